"""Follows vLLM's prefix cache, and shares it with other replicas through vLLM's offloading connector."""
