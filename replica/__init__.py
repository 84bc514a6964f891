"""The replica server puts one engine behind a gRPC port, and reports its load to the scheduler."""
