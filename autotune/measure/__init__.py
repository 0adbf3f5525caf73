"""The correctness check, the timer and the roofline."""
