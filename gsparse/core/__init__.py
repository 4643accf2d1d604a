"""What every other folder may import: the protocol of operations, errors, precisions and files."""
