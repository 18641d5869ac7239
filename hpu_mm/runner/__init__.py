"""Runs a `StepPlan` on the device. The profile run and warm-up go through the same code."""
