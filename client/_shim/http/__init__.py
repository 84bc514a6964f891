"""The shim's HTTP port, which answers as `vllm serve` does."""
