"""Convolution kernels, and the cost model that selects an algorithm."""
