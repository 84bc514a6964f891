"""Assigns each request to a replica. It sees no prompt and no token."""
