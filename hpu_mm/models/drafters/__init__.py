"""This package holds the draft heads for speculative decoding. `protocol.py` defines their interface."""
