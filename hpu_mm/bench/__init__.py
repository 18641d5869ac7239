"""Throughput and latency under a made-up or recorded load, of the engine and of a baseline."""
