"""This package loads peft's LoRA adapters, which are merged into the weights or chosen by each request."""
