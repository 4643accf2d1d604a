"""Writes a tuned product as a program that builds with nvcc alone. See docs/guide/export.md."""
