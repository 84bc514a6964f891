"""The acceptance run of `dpctl verify`, which tries a private mesh on this host against plain vLLM."""
