"""The fused operations: each has a reference in plain JAX, and kernels for both passes."""
