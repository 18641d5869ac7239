"""An executor runs a model's workers, one for each tensor-parallel rank, and relays calls to them.

The workers run in this process (`base.py`), in child processes (`processes.py`) or on Ray (`on_ray.py`).
"""
