"""File names, schema, atomic writes and lookup. It is told the device, and imports no torch."""
