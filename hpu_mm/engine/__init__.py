"""The engine package holds the step loop, and the Python API and the process boundary in front of it.

`EngineCore` turns requests into tokens, and `OutputProcessor` turns tokens into text. `Engine` runs both in
the caller's thread, for `LLM`. `EngineClient` runs the core in another process, for `AsyncLLM` and servers,
or several cores with data parallelism (`parallel/`).
"""
