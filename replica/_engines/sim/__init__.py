"""An engine with no model: made-up tokens at the pace of an 8B model on an H100."""
