"""Many requests at once: their order and pace, which `LLM` shares, and the files of `dpctl batch`."""
