"""This package has drafters, and the references for draft heads."""
