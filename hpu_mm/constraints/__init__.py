"""Constrained decoding: the token masks that hold an answer to a schema, a grammar or a list."""
