"""Maps high-bit-depth samples to 8 bits."""
