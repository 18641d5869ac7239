"""LoRA adapters in peft's format, which are either merged into the weights or chosen by each request."""
