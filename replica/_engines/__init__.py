"""Runs models: the contract that an engine keeps, and the vLLM and sim engines."""
