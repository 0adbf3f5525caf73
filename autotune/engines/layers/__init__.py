"""What the hooks of both engines share for the short launches of a step that no compiler sees."""
