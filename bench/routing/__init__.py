"""Compares routing rules in the simulator. Run it with `make bench-routing`."""
