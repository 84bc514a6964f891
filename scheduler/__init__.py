"""The scheduler assigns each request to a replica. It sees no prompt and no token. Start at `_core.py`."""
