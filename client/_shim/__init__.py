"""The shim gives the mesh an OpenAI-compatible port and a routed gRPC port."""
