"""This package holds the layers that model families share.

Each layer loads its weights itself, and runs on any back end.
"""
