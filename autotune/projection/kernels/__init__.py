"""The three structures of a projection, and their launcher."""
