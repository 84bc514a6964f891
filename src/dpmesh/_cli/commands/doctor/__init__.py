"""`dpctl doctor`: checks this host and the running mesh, and says how to fix each fault."""
