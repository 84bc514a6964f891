"""This is the real engine. Nothing else in dpmesh imports vLLM."""
