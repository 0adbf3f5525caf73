"""Any `@triton.autotune` kernel as something that is checked, tuned apart and stored."""
