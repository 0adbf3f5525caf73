"""Dense projections of a few tokens, whose time is that of reading their weights."""
