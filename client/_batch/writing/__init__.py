"""The output of `dpctl batch`: its formats, and resuming from it."""
