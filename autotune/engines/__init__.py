"""vLLM's and SGLang's own Triton MoE kernels, and their config files. Only `vllm` and `sglang` import an engine."""
