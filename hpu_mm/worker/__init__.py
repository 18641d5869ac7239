"""A worker takes one rank from a config to a warm runner: loading, profiling, memory planning and warm-up.

Start with `worker.py`.
"""
