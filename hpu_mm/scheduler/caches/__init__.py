"""These modules allocate the blocks of each kind of cache, and the LoRA slots."""
