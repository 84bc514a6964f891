"""Shows what the mesh is doing: its metrics and its dashboard."""
