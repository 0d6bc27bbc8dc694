"""Runs benchmarks in worker processes, and formats their results."""
