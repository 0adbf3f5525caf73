"""The engines' own Triton kernels that read a tuned file: MoE, Mamba and dense fp8. One mechanism tunes all three."""
