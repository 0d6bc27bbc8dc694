"""Gives Keras on JAX the results that it has on TensorFlow."""
