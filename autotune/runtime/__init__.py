"""What every call of an operation needs: its config, checks, custom ops, the launch cache and warm-up."""
