"""Runs engines: the replica server, and the supervisor that keeps replicas running."""
