"""Spaces, samplers, the Optuna study and the final selection."""
