"""The sim engine has no model. It makes up tokens at the pace of an 8B model on an H100."""
