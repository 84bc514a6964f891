"""Knows which prompt prefixes each replica probably has in its KV cache."""
