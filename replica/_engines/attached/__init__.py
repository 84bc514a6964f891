"""Puts a running `vllm serve`, reached over HTTP, behind the Engine contract."""
