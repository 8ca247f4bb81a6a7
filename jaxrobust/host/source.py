"""Whether a measurement is of the model as it is now.

The caller's `jit` keeps what a model closed over when it was first traced, and sees only the
weights that it is given.
"""

from dataclasses import dataclass, field
from typing import Self

import jax
import numpy as np

from jaxrobust.arrays import is_traced
from jaxrobust.core.problem import Problem
from jaxrobust.core.records import Cost
from jaxrobust.core.rows import Rows
from jaxrobust.core.screening import differs
from jaxrobust.errors import InputError
from jaxrobust.host.reference import outputs_of
from jaxrobust.models.model import Model, shape_and_dtype
from jaxrobust.program.identity import digest_of_values

_TOLERANCE = 0.05
"""Half precision can move outputs by nearly this share. Less is left to the search on doubts."""
_CHANGED = (
    "The model is not the one that was measured: {}. A jitted function keeps what a model closed "
    "over when it was first traced. Give it the weights as params, or for a PyTorch module pass it "
    "model.current(), and measure again. jrb.evaluate sees every change by itself."
)


@dataclass(frozen=True)
class Source:
    """What a measurement keeps of its model. It has no weights, and all sources are equal.

    Attributes:
        original: The module or the file behind a translation.
        function: A JAX model, with shapes in place of its parameters.
        digest: That of what it closed over.
    """

    original: Model | None = field(default=None, compare=False, repr=False)
    function: Model | None = field(default=None, compare=False, repr=False)
    digest: str = field(default="", compare=False, repr=False)

    @classmethod
    def of(cls, problem: Problem) -> Self:
        """What holds the caller's tracers, or names their mesh, does not outlive the trace."""
        model = problem.model
        if (original := model.original) is not None:
            return cls() if is_traced(original) else cls(original)
        if model.snapshot is None or is_traced(model.constants) or problem.survey().shards_itself:
            return cls()
        shapes = jax.tree.map(shape_and_dtype, model)
        return cls(None, shapes, digest_of_values(model.snapshot.jaxpr))

    def require_unchanged(self, rows: Rows) -> None:
        """Trace a JAX model again, and refuse if it closes over anything else."""
        if self.function is None:
            return
        snapshot = self.function.given(rows.first_context).take_snapshot(rows.x)
        if digest_of_values(snapshot.jaxpr) != self.digest:
            raise InputError(_CHANGED.format("what its function closes over has changed"))


def require_same_outputs(problem: Problem, reference: Model, measured: np.ndarray) -> Cost:
    """Refuse a reference whose clean outputs are, on most rows, not those that were measured."""
    if reference.stochastic:
        return Cost()
    outputs = outputs_of(problem, reference)
    if outputs.shape != measured.shape or differs(measured, outputs, _TOLERANCE).mean() > 0.5:
        raise InputError(_CHANGED.format("its outputs on the clean rows differ"))
    return Cost(len(outputs))
