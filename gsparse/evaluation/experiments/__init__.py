"""Turns the settings of an experiment into cases to measure, and into the workflow's jobs."""
