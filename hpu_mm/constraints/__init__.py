"""This package implements constrained decoding: token masks that keep an answer within a grammar or list."""
