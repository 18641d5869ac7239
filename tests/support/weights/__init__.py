"""This package has adapters and quantized copies of the small checkpoints."""
