"""The capacity planner predicts a model's memory, speed and best buckets from its config files alone.

`proposal.propose` is the entry point. It joins `memory`, `traffic`, `cost_model` and `simulation`, and
`report` presents the result. No code that serves requests imports this package.
"""
