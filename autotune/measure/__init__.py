"""Correctness gate, timer, roofline, compile pool and supervised GPU worker."""
