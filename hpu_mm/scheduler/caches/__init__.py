"""These modules keep the scheduler's books on the KV cache, the encoder cache and the LoRA slots."""
