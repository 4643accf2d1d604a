"""The operations. Each is one folder."""
