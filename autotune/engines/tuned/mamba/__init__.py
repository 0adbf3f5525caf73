"""vLLM's Mamba state update: the decode step of a Mamba2 layer."""
