"""Starts the processes of a mesh, on this host or on Ray, and keeps them running."""
