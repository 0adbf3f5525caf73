"""vLLM: its file names, its Triton MoE kernel as a back end, and our plugin for it."""
