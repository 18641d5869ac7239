"""The model's side of attention: rotary position embeddings, and the inputs of a decoder layer.

The paged attention itself depends on the device, so a layer gets it from `backend.attention(spec)`.
"""
