"""The parts that model families share. Each reads its own weights, and works on any back end."""
