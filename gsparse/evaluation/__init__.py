"""Experiments, the workflow's stages that run them, the result store and the tables."""
