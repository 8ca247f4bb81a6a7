"""Saved points and the model's outputs on them, by which a folder knows its model again.

No fingerprint reaches the weights behind a callback, and two models can agree on every clean row.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrobust.core.problem import Problem
from jaxrobust.errors import InputError
from jaxrobust.host.folder import Folder
from jaxrobust.storage.claim import POINTS

_EXACT, _ROUNDED = 1e-3, 0.05
"""The relative change that is allowed. Half precision and accelerators round by the batch."""


class Witness:
    """Keeps the clean outputs, and the best points of a run's first block with their outputs."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._attacks = 0
        self._has_points = False
        self._clean: np.ndarray | None = None

    def confirm(
        self, problem: Problem, state: Any, score: Callable[[np.ndarray, np.ndarray], np.ndarray]
    ) -> None:
        """Refuse a folder whose outputs are not this model's, before anything is added to it.

        Args:
            problem: The problem, on the host.
            state: Its state after the clean pass.
            score: Gives the outputs on a point for each of some rows.
        """
        clean = self._clean = np.array(state.clean.outputs)
        journal = self._folder.journal
        on_host = problem.model.on_host

        def require_same(old: np.ndarray, new: np.ndarray, inputs: str) -> None:
            tolerance = _EXACT if on_host and not _is_half_precision(old) else _ROUNDED
            if outputs_differ(old, new, tolerance, 2 * state.search_margin.max()):
                raise InputError(
                    f"The folder holds another run. What changed: weights, since the outputs on "
                    f"{inputs} differ. Undo that to go on with it, or name a new folder."
                )

        if stored := self._folder.read(POINTS):
            self._has_points = True
            require_same(stored["clean"], clean, "the clean rows")
            outputs = score(stored["rows"], stored["points"])
            require_same(stored["outputs"], outputs, "its saved points")
        first = journal.remember("clean", lambda: {"outputs": clean})
        require_same(first["outputs"], clean, "the clean rows")
        if not stored and journal.is_replaying and (on_host or problem.survey().has_callback):
            journal.forget()  # It stopped in its first attack, and nothing shows whose that was.

    def update(self, problem: Problem, rows: np.ndarray, state: Callable[..., Any]) -> None:
        """Save these rows' best points, if an attack has been run on them since the last time."""
        journal = self._folder.journal
        if not (journal.is_kept and journal.has_grown):
            return
        if (attacks := int(state().effort.attacks[rows].sum())) == self._attacks:
            return
        self._attacks = attacks
        if problem.logit_model is not None:  # The state has its outputs, and not the model's.
            if self._has_points:
                return
            rows = rows[:0]
        now = state(points=True)
        kept = {"rows": rows, "points": now.points[rows], "outputs": now.best.outputs[rows]}
        self._folder.write(POINTS, kept | {"clean": self._clean})
        self._has_points = True


def outputs_differ(
    old: np.ndarray, new: np.ndarray, tolerance: float = _EXACT, floor: float = 0.0
) -> bool:
    """Whether any output has moved by more than a share of its own size and of the highest one."""
    if old.shape != new.shape:
        return True
    if not old.size:
        return False
    # A row's highest output sets the scale, since a masked class may have any huge negative logit.
    highest = np.abs(old.reshape(len(old), -1).max(1)).astype(np.float64)
    scale = highest[np.isfinite(highest)].max(initial=0)
    allowed = max(tolerance * scale, floor)
    return not np.allclose(new, old, rtol=tolerance, atol=allowed, equal_nan=True)


def _is_half_precision(outputs: np.ndarray) -> bool:
    with np.errstate(over="ignore"):
        narrowed = (outputs.astype(dtype) for dtype in (np.float16, jnp.bfloat16))
        return any(np.array_equal(each.astype(outputs.dtype), outputs, True) for each in narrowed)
