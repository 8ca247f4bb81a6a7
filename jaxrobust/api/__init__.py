"""The entry points, one to a file."""
