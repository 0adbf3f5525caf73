"""A model's config files, its number formats and its split over GPUs. Each operation reads its own layers."""
