"""This package has the reference and the requests for embedders and rerankers."""
