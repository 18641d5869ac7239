"""The forms that a linear layer's weight can take: unquantized, or quantized to FP8."""
