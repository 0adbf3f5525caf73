"""Paged decode, MLA decode and ragged attention: their problems, kernels, reference, inputs and commands."""
