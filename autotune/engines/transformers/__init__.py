"""Our kernels inside transformers."""

NAME = "autotune"  # under which its experts and its attention know us
