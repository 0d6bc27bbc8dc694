"""TensorFlow and Keras 2 import compatibility."""
