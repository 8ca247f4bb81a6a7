"""Saved points and the model's outputs on them, by which a folder knows its model again.

No fingerprint reaches the weights behind a callback, and two models can agree on every clean row.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrobust.arrays import take_rows
from jaxrobust.core.judge import judge
from jaxrobust.core.problem import Problem
from jaxrobust.core.rows import row_keys
from jaxrobust.core.state import State
from jaxrobust.errors import InputError
from jaxrobust.host.session import Session
from jaxrobust.models.direct import draws_in_batches
from jaxrobust.storage.claim import POINTS

_MOST_POINTS = 256
_OWN_DRAWS = 8
_EXACT = 1e-3
_ROUNDED = 0.05
"""The relative change that is allowed. Half precision and accelerators round by the batch."""


class Witness:
    """Keeps a run's clean outputs, and some best points of its first block with their outputs."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._clean = np.array(session.state.clean.outputs)
        self._follows_tile = draws_in_batches(session.problem.model)
        if self._follows_tile:
            self._clean = _on_own_draws(session.problem)
        self._block = session.blocks.indices[0]
        self._attacks = 0

    def confirm(self) -> None:
        """Refuse a folder whose outputs are not this model's, before anything is added to it."""
        session = self._session
        stored = session.folder.read(POINTS)
        if not stored:
            self._save(np.zeros(0, int))
        else:
            self._require_same(stored["clean"], self._clean, "the clean rows")
            self._require_same(stored["outputs"], self._outputs_at(stored), "its saved points")
            self._attacks = int(stored["attacks"])
        # If it stopped in its first attack, nothing shows whose weights that had.
        if not self._attacks and session.problem.survey().has_callback:
            session.steps.forget()

    def update(self) -> None:
        """Save some best points, if an attack has been run on their block since the last time."""
        session = self._session
        if not session.folder.journal.is_kept:
            return
        attacks = session.state.effort.attacks[self._block]
        # With a logit model the state has that one's outputs, so earlier points are left in place.
        is_replaced = session.problem.logit_model is not None or self._follows_tile
        if attacks.sum() <= self._attacks or (is_replaced and self._attacks):
            return
        self._attacks = int(attacks.sum())
        moved = session.state.best.distance[self._block] > 0
        self._save(self._block[moved][: 0 if is_replaced else _MOST_POINTS])

    def _save(self, rows: np.ndarray) -> None:
        session = self._session
        if session.folder.journal.is_kept:
            state = session.blocks.state(points=True)
            points = {
                "rows": rows,
                "points": state.points[rows],
                "outputs": state.best.outputs[rows],
            }
            session.folder.write(POINTS, points | {"clean": self._clean, "attacks": self._attacks})

    def _outputs_at(self, stored: dict[str, np.ndarray]) -> np.ndarray:
        """These passes are not counted, so that a resumed run costs what a whole one does."""
        session = self._session
        blocks = session.blocks
        outputs = np.zeros_like(stored["outputs"])
        for index in blocks.indices:
            here = np.isin(stored["rows"], index)
            if not here.any():
                continue
            places = blocks.places(index)[np.searchsorted(index, stored["rows"][here])]
            points = np.zeros((blocks.size, *stored["points"].shape[1:]), stored["points"].dtype)
            points[places] = stored["points"][here]
            chosen = np.isin(np.arange(blocks.size), places)

            def score(
                problem: Problem, state: State, at: Any = (points, chosen)
            ) -> tuple[State, Any]:
                return state, judge(problem, at[0], state.tie_margin, at[1]).outputs

            outputs[here] = session.problem.placement.fetch(session.visit(index, score))[places]
        return outputs

    def _require_same(self, old: np.ndarray, new: np.ndarray, inputs: str) -> None:
        session = self._session
        is_exact = session.problem.model.on_host and not _is_half_precision(old)
        floor = 2 * session.state.search_margin.max()
        if outputs_differ(old, new, _EXACT if is_exact else _ROUNDED, floor):
            raise InputError(
                f"The folder holds another run. What changed: weights, since the outputs on "
                f"{inputs} differ. Undo that to go on with it, or name a new folder."
            )


def _on_own_draws(problem: Problem) -> np.ndarray:
    """A few clean rows' outputs, on draws that do not depend on their places in a tile."""
    rows = take_rows(problem.rows, slice(_OWN_DRAWS))
    keys = row_keys(problem.key, rows.ids)
    return np.asarray(problem.model.given(rows.context).predict_rows(rows.x, keys), np.float32)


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
