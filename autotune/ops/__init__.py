"""What model code calls: operations that check their arguments, look up a config and launch."""
