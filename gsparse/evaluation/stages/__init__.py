"""The work of the jobs: fetching, building, measuring and training."""
