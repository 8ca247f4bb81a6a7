"""What needs concrete values: streaming, files, progress, and the choice of a repair."""
