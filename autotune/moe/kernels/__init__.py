"""The Triton kernels of the MoE layer, and their launcher."""
