"""Finds duplicate images, which would leak between the splits."""
