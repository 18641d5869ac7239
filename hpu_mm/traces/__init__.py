"""Traces record the arrival times and sizes of requests, for `hpu-mm plan` and `hpu-mm bench` to read."""
