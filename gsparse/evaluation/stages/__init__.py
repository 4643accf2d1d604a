"""The work of the workflow's jobs: fetching, building, measuring and training. It serves any registered operation."""
