"""Tracks the replicas, their states and the names that they serve."""
