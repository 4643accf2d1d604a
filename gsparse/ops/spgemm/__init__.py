"""The product of two sparse matrices."""
