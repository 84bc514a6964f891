"""Takes one request to a replica, and to another if that one fails."""
