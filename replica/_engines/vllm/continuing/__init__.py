"""Lets one replica continue an answer that vLLM began on another."""
