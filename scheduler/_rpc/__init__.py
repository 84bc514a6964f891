"""Connects the scheduler's logic to the network and the clock."""
