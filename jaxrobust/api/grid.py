"""A grid of an attack's settings, and the record of which rows each has been run on."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxrobust.api.preflight import refuse_misfits
from jaxrobust.api.session import Session
from jaxrobust.arrays import setting
from jaxrobust.checks.check import skipped
from jaxrobust.core.campaign import Stage
from jaxrobust.core.run import require_attack
from jaxrobust.errors import InputError
from jaxrobust.reports.sweep import SweepReport
from jaxrobust.threats.base import Threat


class Grid:
    """Every combination of some fields' values. All draw the same starts, so they compare fairly.

    Attributes:
        settings: Each combination, in plain values.
        stages: What runs each, with no rows yet.
    """

    def __init__(self, attack: Any, grid: Any, threat: Threat) -> None:
        require_attack(attack)
        if not isinstance(grid, Mapping) or not grid:
            raise InputError(
                f'grid must map fields to values, as in {{"steps": [10, 40]}}: got {grid!r}.'
            )
        self.settings: list[dict[str, Any]] = []
        self.stages: list[Stage] = []
        for values in itertools.product(*(_values(name, each) for name, each in grid.items())):
            chosen = dict(zip(grid, values, strict=True))
            eps = None if "eps" not in chosen else setting(chosen["eps"], "eps")
            changed = attack.replace(**{n: v for n, v in chosen.items() if n != "eps"})
            plain = changed.settings() | {"eps": eps if eps is None else float(f"{eps:.6g}")}
            self.settings.append({name: plain.get(name) for name in grid})
            name, room = (
                f"setting {len(self.settings)}",
                None if eps is None else threat.with_eps(eps),
            )
            self.stages.append(Stage(name, changed, np.zeros(0, int), threat=room, seed="grid"))


class Trials:
    """Runs a grid's settings in a session.

    Attributes:
        tried: Which rows each setting has been run on, of shape (settings, rows).
        flipped: Which it flipped.
        loss: The loss that it reached.
    """

    def __init__(self, grid: Grid, session: Session) -> None:
        self.grid, self.session, self.campaign = grid, session, session.campaign
        refuse_misfits(self.campaign, None, [stage.attack for stage in grid.stages], guided=False)
        shape = len(grid.stages), len(self.campaign.rows.x)
        self.tried, self.flipped = np.zeros((2, *shape), bool)
        self.loss = np.full(shape, -np.inf)
        self.campaign.attack_together(grid.stages)  # With no rows, this only lists them in order.

    def run(self, numbers: Sequence[int], rows: np.ndarray, chunk: int = 1) -> None:
        """Run some settings on the same rows, with up to `chunk` of them vmapped together."""
        programs: dict[Any, list[int]] = {}
        for number in numbers:
            programs.setdefault(jax.tree.structure(self.grid.stages[number].attack), []).append(
                number
            )
        for alike in programs.values():
            size = -(-len(alike) // -(-len(alike) // chunk))
            for group in (alike[start : start + size] for start in range(0, len(alike), size)):
                stages = [self.grid.stages[number]._replace(rows=rows) for number in group]
                for number, judged in zip(
                    group, self.campaign.attack_together(stages, size), strict=True
                ):
                    self.tried[number, rows], self.flipped[number, rows] = True, judged.met
                    self.loss[number, rows] = np.nan_to_num(
                        judged.loss, nan=-np.inf, neginf=-np.inf
                    )

    def report(self, best: int, budget: str) -> SweepReport:
        """The worst case of each row, and all that was tried."""
        unchecked = skipped(
            "all", "A sweep runs no checks. Give its best attack to evaluate.", required=True
        )
        fields: dict[str, Any] = {
            "settings": tuple(self.grid.settings),
            "tried": self.tried,
            "flipped": self.flipped,
        }
        return self.session.report(SweepReport, [unchecked], budget, best=int(best), **fields)


def _values(name: str, values: Any) -> list[Any]:
    if isinstance(values, str) or not np.iterable(values) or not (listed := list(values)):
        raise InputError(f"grid[{name!r}] must be a list of one or more values: got {values!r}.")
    return listed
