"""From an experiment's settings to its cases and jobs."""
