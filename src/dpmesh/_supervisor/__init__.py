"""Starts the processes of a mesh on this machine, and keeps them running."""
