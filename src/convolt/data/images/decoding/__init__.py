"""Reads image files: headers, 8-bit pixels and high-bit-depth samples."""
