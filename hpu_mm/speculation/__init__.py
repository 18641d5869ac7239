"""This package drafts tokens for speculative decoding, on the host's side of the engine.

Start with `speculator.py`. It asks a `Proposer` for drafts whenever `backoff.py` expects them to save time.
"""
