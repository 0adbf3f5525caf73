"""What gets tuned: the protocol, and one module for each operation."""
