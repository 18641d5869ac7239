"""This package carries requests and replies for every API, and limits what a client can cost the host."""
