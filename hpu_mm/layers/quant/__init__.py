"""This package holds the forms of a linear layer's weight: unquantized, or quantized to FP8."""
