"""This package holds everything that calls the mesh: the Python client, the shim, `LLM` and batches."""
