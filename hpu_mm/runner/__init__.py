"""The runner executes a `StepPlan` on one device: the encoder, the forward pass and the sampler.

Start with `runner.py`. The profile run and warm-up use the same code as serving, so they compile the same
shapes and need the same memory.
"""
