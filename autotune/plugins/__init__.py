"""Our operations inside transformers and vLLM."""
