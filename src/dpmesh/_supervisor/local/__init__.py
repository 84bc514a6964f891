"""Runs replicas as child processes, on this host's GPUs."""
