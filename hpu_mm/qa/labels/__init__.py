"""This package measures a model's accuracy on a user's own labels, and compares two such measurements."""
