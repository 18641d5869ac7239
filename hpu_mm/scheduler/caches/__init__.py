"""These modules allocate the blocks of the KV cache and of the encoder cache, and the LoRA slots."""
