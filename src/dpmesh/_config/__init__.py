"""What a user can set: on an engine, on the scheduler and on a whole mesh."""
