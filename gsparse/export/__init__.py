"""Writes a tuned product as a C library and a test program that build with nvcc alone. See docs/guide/export.md."""
