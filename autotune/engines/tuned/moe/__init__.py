"""The engines' Triton MoE kernel."""
