"""Triton kernels, each with its launcher, problem, config and default. No files, no search."""
