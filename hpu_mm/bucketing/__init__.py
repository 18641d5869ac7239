"""Which shapes exist, and which one a step takes."""
