"""Compiles, caches and registers kernels, and calls them from XLA."""
