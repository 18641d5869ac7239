"""A discrete-event simulation of the engine's scheduler predicts throughput and latency."""
