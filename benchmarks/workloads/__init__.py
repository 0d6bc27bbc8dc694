"""Framework-independent descriptions of the benchmarked models, and their data."""
