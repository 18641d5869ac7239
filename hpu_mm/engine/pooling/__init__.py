"""This package has the host's part of pooling: the calls of the Python API, and the finishing of vectors."""
