"""Carries out vLLM's administrative routes on all of a model's engines, as if they were one."""
