"""This package holds the forms of the weights of linear layers and experts: unquantized, or FP8."""
