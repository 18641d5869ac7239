"""This package runs a draft head beside its target, for the speculative methods `mtp` and `eagle3`.

A head reads pairs of the target's state at one token and the embedding of the next. After every step of the
target, `follower.py` stores what later drafts need of the step's tokens. `drafter.py` then makes the drafts.

All that the head stores lies in the target's cache blocks, and depends on no token after the block's last. So
it is still right after a prefix hit, a copy or a preemption, and nothing is kept for a sequence.
"""
