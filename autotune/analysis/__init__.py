"""Trials as DataFrames, plots, and the report."""
