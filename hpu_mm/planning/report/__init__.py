"""Reports present the planner's result as terminal text, as JSON and as an HTML page."""
