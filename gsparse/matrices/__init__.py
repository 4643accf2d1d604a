"""The CSR form that the rest of gsparse takes, and the ways to read, download, generate, prune and quantise one."""
