"""Exact answers for small ReLU networks, from a mixed-integer program (Tjeng et al. 2019).

It shares no code with the library.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

Layers = Sequence[tuple[Any, Any]]
"""The weights, inputs first, and the bias of each layer. All but the last end in a ReLU."""


def network(layers: Layers, x: Any) -> Any:
    """In NumPy or in JAX."""
    for weights, bias in layers[:-1]:
        x = (x @ weights + bias).clip(min=0)
    return x @ layers[-1][0] + layers[-1][1]


def random_layers(*widths: int, seed: int = 0) -> Layers:
    rng = np.random.default_rng(seed)
    return [
        (rng.normal(0, (2 / inputs) ** 0.5, (inputs, units)).astype("f"), np.zeros(units, "f"))
        for inputs, units in itertools.pairwise(widths)
    ]


class Program:
    """The constraints that tie a network's outputs to a box of inputs.

    Each hidden unit has a variable for its value, and a binary one for whether it is on. Its range
    comes from the linear relaxation of the layers before it. The last variable is `highest`'s.
    """

    def __init__(self, layers: Layers, lower: np.ndarray, upper: np.ndarray) -> None:
        self.inputs = len(lower)
        self.size = self.inputs + 2 * sum(len(bias) for _, bias in layers[:-1]) + 1
        self.bounds = Bounds(np.zeros(self.size), np.zeros(self.size))
        self.is_binary = np.zeros(self.size, bool)
        self.constraints: list[LinearConstraint] = []
        self._variables = np.eye(self.size)
        self._used = 0
        values = self._new(lower, upper)
        for weights, bias in layers[:-1]:
            values = self._relu(np.asarray(weights).T @ values, np.asarray(bias))
        self.outputs = np.asarray(layers[-1][0]).T @ values
        self.bias = np.asarray(layers[-1][1])

    def highest(self, margins: np.ndarray, seconds: float, floor: float = -np.inf) -> Any:
        """The input at which the least of `margins @ outputs` is highest, as found in that time.

        Returns:
            That input, or `None` if none was found above `floor`.
        """
        least = self._variables[-1]
        self.bounds.lb[-1], self.bounds.ub[-1] = floor, np.inf
        under_each = LinearConstraint(least - margins @ self.outputs, ub=margins @ self.bias)
        found = milp(
            -least,
            constraints=[*self.constraints, under_each],
            integrality=self.is_binary,
            bounds=self.bounds,
            options={"time_limit": seconds},
        )
        return None if found.x is None else found.x[: self.inputs]

    def _new(self, lower: np.ndarray, upper: np.ndarray, binary: bool = False) -> np.ndarray:
        new = slice(self._used, self._used + len(lower))
        self.bounds.lb[new], self.bounds.ub[new], self.is_binary[new] = lower, upper, binary
        self._used = new.stop
        return self._variables[new]

    def _relu(self, sums: np.ndarray, bias: np.ndarray) -> np.ndarray:
        low = self._least(sums) + bias
        high = bias - self._least(-sums)
        values = self._new(low.clip(min=0), high.clip(min=0))
        on = self._new(low > 0, high > 0, binary=True)
        self.constraints += [
            LinearConstraint(sparse.csr_array(values - sums), lb=bias),
            LinearConstraint(sparse.csr_array(values - sums - low[:, None] * on), ub=bias - low),
            LinearConstraint(sparse.csr_array(values - high.clip(min=0)[:, None] * on), ub=0),
        ]
        return values

    def _least(self, sums: np.ndarray) -> np.ndarray:
        if not self.constraints:
            return sums.clip(min=0) @ self.bounds.lb + sums.clip(max=0) @ self.bounds.ub
        relaxed = (milp(row, constraints=self.constraints, bounds=self.bounds) for row in sums)
        return np.array([found.fun for found in relaxed])
