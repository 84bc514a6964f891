"""Makes the metrics that the shim exports: its own, the fleet's and the engines'."""
