"""Looks at what is stored and what is missing, and at what compiles, for `verify`, `list`, `missing` and `doctor`."""
