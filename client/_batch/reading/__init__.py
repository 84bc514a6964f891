"""The input of `dpctl batch`: its formats, and how its rows become requests."""
