"""The activation between the two projections of a shared expert, with that expert's own gate."""
