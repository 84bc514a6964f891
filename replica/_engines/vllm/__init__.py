"""The real engine. Nothing else in dpmesh imports vLLM."""
