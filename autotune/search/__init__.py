"""Spaces, the Optuna driver, the final race, and runners."""
