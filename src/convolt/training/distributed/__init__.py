"""Data-parallel training on several processes."""
