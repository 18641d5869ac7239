"""This package has general helpers that know nothing of inference, such as files, logs and validation."""
