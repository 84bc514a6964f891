"""Holds each model's desired state, and plans how supervisors reach it."""
