"""Whether a model fits a card, and with which buckets, from its config files alone."""
