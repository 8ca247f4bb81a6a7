"""An ONNX graph as an immutable program, and how it runs.

Graphs compare by value and hold no weights, so that two files of one architecture share their
compiled attacks.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxrobust.errors import InputError
from jaxrobust.importers.onnx.dtypes import keeping
from jaxrobust.importers.onnx.operators import Operator

_MISFITS = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError)
"""What NumPy and JAX raise for inputs and attributes that make no sense together."""


@dataclass(frozen=True)
class Constant:
    """An array that is a part of the program, in a form that can be hashed."""

    dtype: np.dtype
    shape: tuple[int, ...]
    data: bytes

    @classmethod
    def of(cls, array: np.ndarray) -> "Constant":
        """Freeze an array."""
        return cls(array.dtype, array.shape, array.tobytes())

    def array(self) -> np.ndarray:
        """A read-only view."""
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


@dataclass(frozen=True)
class Node:
    """One use of an operator. An optional input or output that is left out has an empty name."""

    label: str
    operator: Operator
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: tuple[tuple[str, Any], ...]

    def apply(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """The node's outputs. An error names the node, and what it was given."""
        arguments = [
            value.tolist() if position in self.operator.static and np.ndim(value) else value
            for position, value in enumerate(inputs)
        ]
        attributes = {
            name: value.array() if isinstance(value, Constant) else value
            for name, value in self.attributes
        }
        operands = [v for position, v in enumerate(inputs) if position not in self.operator.static]
        try:
            with keeping(_dtypes([*operands, *attributes.values()])):
                results = self.operator.function(*arguments, **attributes)
        except InputError as error:
            raise InputError(f"{self.label} cannot be translated: {error}.") from error
        except _MISFITS as error:
            given = ", ".join(f"{v.dtype}{list(v.shape)}" for v in inputs if v is not None)
            raise InputError(f"{self.label} cannot be applied to {given}: {error}") from error
        results = results if isinstance(results, tuple) else (results,)
        if any(self.outputs[len(results) :]):
            raise InputError(
                f"{self.label} cannot be translated: its outputs {self.outputs[len(results) :]} "
                "are not supported."
            )
        return results


def _dtypes(values: Sequence[Any]) -> list[np.dtype]:
    """Those of the arrays among the values, and those that are dtypes themselves."""
    dtypes = [value for value in values if isinstance(value, np.dtype)]
    return dtypes + [value.dtype for value in values if hasattr(value, "dtype")]


@dataclass(frozen=True)
class Graph:
    """Nodes in an order in which they can run.

    Attributes:
        nodes: Those that the outputs depend on.
        outputs: The names of the results.
        constants: The tensors that are not weights: shapes, axes and other 64-bit integers.
        static: The names of the values that decide a shape, and so are computed while tracing.
    """

    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]
    constants: tuple[tuple[str, Constant], ...]
    static: frozenset[str]

    def run(self, given: Mapping[str, Any]) -> list[Any]:
        """The outputs, from the inputs and the weights by name."""
        values = {name: constant.array() for name, constant in self.constants} | dict(given)
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            for node in self.nodes:
                inputs = [values[name] if name else None for name in node.inputs]
                if self.static.isdisjoint(node.outputs):
                    results = node.apply(inputs)
                else:
                    with jax.ensure_compile_time_eval():
                        results = [np.asarray(result) for result in node.apply(inputs)]
                values.update(zip(node.outputs, results, strict=False))
        return [values[name] for name in self.outputs]
