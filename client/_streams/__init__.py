"""Holds the gRPC streams that all of a client's requests share."""
