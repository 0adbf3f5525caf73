"""The RMS norm between two projections, with the sum before it or the gate after it."""
