"""This package renders conversations with chat templates, and reads reasoning and tool calls in answers."""
