"""OpenAI's API over HTTP, and its batch files."""
