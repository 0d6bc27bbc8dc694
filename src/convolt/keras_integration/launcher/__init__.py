"""Runs a user's script, and its worker processes, with Convolt enabled."""
