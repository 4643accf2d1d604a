"""What every other folder may import: the protocol of operations, errors, precisions, files and the disk cache."""
