"""Chat templates, histories, tool calls and reasoning."""
