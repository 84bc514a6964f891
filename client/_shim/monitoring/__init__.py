"""Serves the routes for watching the mesh, and the dashboard's page."""
