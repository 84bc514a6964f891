"""The commands that change what a running model has loaded."""
