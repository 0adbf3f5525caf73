"""The fused mixture-of-experts layer: its problem, kernels, reference, inputs and command."""
