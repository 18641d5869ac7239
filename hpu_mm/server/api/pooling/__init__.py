"""Serves the routes of pooling models, which give vectors and scores in place of text."""
