"""vLLM, SGLang and transformers, one package each, and what they share. `tuned` has the engines' own kernels."""
