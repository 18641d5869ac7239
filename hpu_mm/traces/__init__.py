"""Traces record the sizes of requests. The engine writes them, and `plan` and `bench` read them."""
