"""The portable Triton kernels of attention, which share one online-softmax loop."""
