"""From what users pass to a `Request`. All that can be wrong with one is found here, before it runs."""
