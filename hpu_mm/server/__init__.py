"""The server answers OpenAI's and Anthropic's APIs over HTTP, while the engine runs in another process.

A request passes `telemetry` (its id, log line and metrics), then `http` (key, limits and parsing), and
reaches its handler in `api`, which `api/routes.py` lists.
"""
