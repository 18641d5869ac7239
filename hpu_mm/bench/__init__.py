"""This package implements `hpu-mm bench`, which measures throughput and latency.

It runs a synthetic or a recorded load on the engine, on a baseline such as transformers, or on a server.
"""
