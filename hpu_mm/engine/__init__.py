"""Start-up, the step loop, and the `LLM` class in front of them."""
