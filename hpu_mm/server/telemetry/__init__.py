"""This package shows operators what the server does, through metrics, traces, probes and the log."""
