"""Protos and generated stubs of the dpmesh gRPC API."""
