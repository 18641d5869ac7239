"""Decides who runs next, and owns the pages of both caches. No tensors here."""
