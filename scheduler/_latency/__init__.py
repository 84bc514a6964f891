"""Predicts TTFT and TPOT from each replica's load and learned speed."""
