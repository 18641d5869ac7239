"""This package holds the model's side of attention: RoPE, and the per-step inputs of a decoder layer.

The paged attention itself depends on the device, so a layer gets it from `backend.attention(spec)`.
"""
