"""General helpers that know nothing of inference: files, logs, validation and the like."""
