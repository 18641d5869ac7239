"""The scheduler decides which sequences run in each step, and allocates their cache blocks.

Start with `scheduler.py`. This package only does bookkeeping: it holds no tensors and never imports torch.
"""
