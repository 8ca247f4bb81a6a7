"""A function's program as JAX traces it, and the one interpreter that applies rule sets to it."""
