"""Admits requests, runs them on the engine and counts their load."""
