"""Decides which waiting request goes next, and which may not wait at all."""
