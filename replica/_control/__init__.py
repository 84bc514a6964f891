"""Reports to the scheduler, obeys it, and watches the engine and the other ranks."""
