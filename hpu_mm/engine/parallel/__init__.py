"""Data parallelism runs several engines behind one process, and routes each request to one of them."""
