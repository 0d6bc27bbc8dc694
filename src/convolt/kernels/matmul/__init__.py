"""Matrix multiplication, and the microkernel that other kernels share."""
