"""Bucketing defines the fixed set of tensor shapes that run on the device, and picks one for each step.

A Gaudi compiles a recipe for every new shape, which takes seconds. So every step is padded to one of a few
shapes, the buckets, which are all compiled during warm-up. Start with `buckets.py`. This package never
imports torch.
"""
