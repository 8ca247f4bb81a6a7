"""AutoAttack's ensembles as stages (Croce and Hein 2020, arXiv 2003.01690).

The settings have the names that AutoAttack's users know them by.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from jaxtyping import PRNGKeyArray

from jaxrobust.attacks import APGD, FAB, Attack, Square
from jaxrobust.core.problem import Problem
from jaxrobust.core.state import State
from jaxrobust.errors import InputError
from jaxrobust.objectives.classification import Misclassify
from jaxrobust.objectives.losses import cross_entropy, dlr_or_margin
from jaxrobust.stages.stage import RunAttack, Stage
from jaxrobust.threats import L1, L2, Linf

VERSIONS = {
    "standard": ("apgd-ce", "apgd-t", "fab-t", "square"),
    "plus": ("apgd-ce", "apgd-dlr", "fab", "square", "apgd-t", "fab-t"),
    "rand": ("apgd-ce", "apgd-dlr"),
}
_SQUARE_SCHEDULE = 10_000


@dataclass(slots=True)
class APGDSettings:
    """Those of `apgd-ce` and `apgd-dlr`, or of `apgd-t`."""

    n_iter: int = 100
    n_restarts: int = 1
    n_target_classes: int = 9
    eot_iter: int = 1


@dataclass(slots=True)
class FABSettings:
    """Those of `fab` and `fab-t`."""

    n_iter: int = 100
    n_restarts: int = 1
    n_target_classes: int = 9


@dataclass(slots=True)
class SquareSettings:
    """Those of `square`."""

    n_queries: int = 5000
    n_restarts: int = 1
    p_init: float = 0.8


@dataclass
class Ensemble:
    """Some of the six attacks in order, each of which gets the survivors of the last."""

    attacks_to_run: Sequence[str] = ()
    apgd: APGDSettings = field(default_factory=APGDSettings)
    apgd_targeted: APGDSettings = field(default_factory=APGDSettings)
    fab: FABSettings = field(default_factory=FABSettings)
    square: SquareSettings = field(default_factory=SquareSettings)

    @classmethod
    def published(cls, version: str, norm: str) -> "Ensemble":
        """One of `VERSIONS`, or else the settings that a custom one begins with."""
        ensemble = cls(list(VERSIONS.get(version, ())))
        if version == "rand":
            ensemble.apgd.eot_iter = 20
        elif version != "standard":
            ensemble.apgd.n_restarts = ensemble.fab.n_restarts = 5
        elif norm == "L1":
            ensemble.apgd.n_restarts = ensemble.apgd_targeted.n_target_classes = 5
        return ensemble

    def stages(self) -> list[Stage]:
        """The stages that run it."""
        return [
            RunAttack(name, attack)
            for name in self.attacks_to_run
            for attack in self._attacks(name)
        ]

    def _attacks(self, name: str) -> list[Attack]:
        fab = self.fab
        match name:
            case "apgd-ce":
                return [_apgd(self.apgd).replace(loss=cross_entropy)]
            case "apgd-dlr":
                return [_apgd(self.apgd).replace(loss=dlr_or_margin)]
            case "apgd-t":
                targets = self.apgd_targeted.n_target_classes
                return [_apgd(self.apgd_targeted).replace(targets=targets)]
            case "fab-t":
                return [FAB(fab.n_iter, targets=fab.n_target_classes)]
            case "fab":  # A run for each class costs what the original's gradient for each does.
                first = FAB(fab.n_iter, targets=fab.n_target_classes)
                if fab.n_restarts == 1:
                    return [first]
                return [first, first.replace(restarts=max(fab.n_restarts - 1, 2))]
            case "square":
                queries, area = self.square.n_queries, self.square.p_init
                return [
                    Square(queries, area=area, schedule=_SQUARE_SCHEDULE)
                ] * self.square.n_restarts
        raise InputError(f"attacks_to_run may name {VERSIONS['plus']}: got {name!r}.")


def _apgd(settings: APGDSettings) -> APGD:
    return APGD(settings.n_iter, settings.n_restarts, eot_samples=settings.eot_iter)


class _Standard(Stage):
    """One attack of the standard ensemble, whose settings depend on the norm."""

    def fitted(self, problem: Problem) -> Stage:
        if not (isinstance(problem.threat, Linf | L2 | L1) and type(problem.goal) is Misclassify):
            raise InputError(
                'preset="autoattack" is for misclassification under Linf, L2 or L1, with no goal '
                'or detector. Use preset="standard".'
            )
        stages = Ensemble.published("standard", problem.threat.name).stages()
        return next(stage for stage in stages if stage.name == self.name)

    def __call__(self, problem: Problem, state: State, key: PRNGKeyArray) -> State:
        return self.fitted(problem)(problem, state, key)


STANDARD: list[Stage] = [_Standard(name) for name in VERSIONS["standard"]]
