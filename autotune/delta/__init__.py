"""The gated delta rule's decode step, with the short convolution before it."""
