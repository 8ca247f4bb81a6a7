"""ONNX's operators as JAX functions. Importing a module enters its operators in the table."""

from jaxrobust.importers.onnx.operators import (  # noqa: F401
    activations,
    arithmetic,
    classical,
    indexing,
    layers,
    quantisation,
    reductions,
    resize,
    shapes,
    spatial,
)
from jaxrobust.importers.onnx.operators.table import OPERATORS, Operator, look_up

__all__ = ["OPERATORS", "Operator", "look_up"]
