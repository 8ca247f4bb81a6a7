"""A function's program as JAX traces it, and the one interpreter that applies rule sets to it."""

from jaxrobust.program.graph import Program, Step, Value
from jaxrobust.program.interpreter import RuleSet, Shadowed, Values, rewritten

__all__ = ["Program", "RuleSet", "Shadowed", "Step", "Value", "Values", "rewritten"]
