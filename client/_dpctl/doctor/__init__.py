"""`dpctl doctor`."""
