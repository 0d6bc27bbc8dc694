"""Each framework's implementation of a workload."""
