"""Studies: the experiments that measure whole programs and models, each into a table of its own."""
