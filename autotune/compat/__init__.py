"""All that depends on Triton's version or on its private parts. Importing this package imports nothing."""
