"""SGLang: its file names, and its Triton MoE kernel as a back end."""
