"""Image data sets: layouts, preprocessing, caching, deduplication and splitting."""
