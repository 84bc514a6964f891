"""Answers the requests of `dpmesh.LLM` as `vllm.LLM` would, with no OpenAI layer in between."""
