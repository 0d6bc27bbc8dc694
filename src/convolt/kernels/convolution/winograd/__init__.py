"""Winograd's minimal filtering algorithms."""
