"""Compilers, devices, memory and timers. Nothing here knows about any one operation."""
