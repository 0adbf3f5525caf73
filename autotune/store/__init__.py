"""File names, the schema, atomic writes and the loader. It is told the device, and imports no torch."""
