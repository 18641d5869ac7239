"""Each module here holds one API: its request bodies, its handler and the form of its replies."""
