"""What an evaluation does, and in what order. `evaluate` and `measure` both follow it."""
