"""Warnings about mistakes in data, labels and losses."""
