"""Runs Keras's steps on the engine, several steps in each call."""
