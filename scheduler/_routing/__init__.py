"""Decides which replica takes a request, and whether it takes it now."""
