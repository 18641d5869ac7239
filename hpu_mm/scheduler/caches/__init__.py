"""The scheduler's bookkeeping for the KV cache, the encoder cache and the LoRA slots."""
