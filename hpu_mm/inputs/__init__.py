"""This package turns what users pass into a `Request`, and finds all that is wrong with it before it runs."""
