"""From a model's config files, or an engine's log, to the sizes of one GPU's problems. Fields count, not names."""
