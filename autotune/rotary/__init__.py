"""What lies between a layer's projection and its attention: the heads' norms, RoPE, and the cache write."""
