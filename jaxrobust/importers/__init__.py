"""Models of other frameworks, translated into pure JAX."""
