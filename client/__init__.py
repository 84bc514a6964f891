"""Everything that calls the mesh: the Python client, the shim and dpctl."""
