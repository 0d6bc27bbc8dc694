"""The infrastructure of all kernels: base class, schedule, geometry, row blocks and prefetching."""
