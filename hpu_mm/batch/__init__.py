"""Answers a batch file or a folder, and resumes where an earlier run stopped."""
