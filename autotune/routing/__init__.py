"""A router's choice of experts, from its logits."""
