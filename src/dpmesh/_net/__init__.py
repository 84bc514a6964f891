"""Makes the connections between the parts, and decides who may use them."""
