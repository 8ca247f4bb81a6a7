"""The presets of `evaluate` and `measure`. Each is a list of stages, to read and to extend."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from jaxrobust.attacks import MIM, PGD, Attack, SigmaZero, Square, TableSearch
from jaxrobust.attacks.base import require_attack
from jaxrobust.core.problem import Problem
from jaxrobust.core.search import MOST_TARGETS
from jaxrobust.errors import InputError
from jaxrobust.objectives.losses import margin
from jaxrobust.objectives.parts import FEW_PARTS, Parts
from jaxrobust.objectives.regression import Regression
from jaxrobust.objectives.top_k import TopK
from jaxrobust.stages import ensemble
from jaxrobust.stages.round import Among, Round
from jaxrobust.stages.stage import RunAttack, Stage
from jaxrobust.threats import L0, L1

# Long smoothed steps find the widest basin from any start, so restarting them adds little. Short
# steps from a corner stay in the basin where they began, so restarts explore.
smooth = partial(PGD, step_size=2, decay=1, momentum=0.5, smoothing=0.1)
sharp, blurred = partial(smooth, smoothing=0.03), partial(smooth, smoothing=0.4)
local = partial(smooth, step_size=0.3, start="boundary", smoothing=0.005)
local_smooth = partial(local, smoothing=0.03)

_again = partial(Round, among=Among.LAST_ROUND)
_BLACK_BOX_RUNS = 4


def _special_cases(steps: int) -> list[Stage]:
    """Searches that targeted PGD is no match for, on the problems that have one."""
    untargeted = partial(Round, targets=0, each=1)
    sparse = SigmaZero(5 * steps, smoothing=0.1)
    return [
        # A stochastic model's draws may share their errors out among classes.
        untargeted(
            "untargeted, over draws", smooth(steps), when=lambda problem: problem.model.stochastic
        ),
        untargeted("fewest features", sparse, when=lambda problem: isinstance(problem.threat, L0)),
        # A target has to beat each rival, which is not the same as having the best odds. The
        # margin's gradient switches between rivals, and only their sum points between them.
        untargeted("target against all rivals", MIM(steps, loss=margin), when=_has_given_targets),
    ]


def _tables(steps: int, targets: int, restarts: int) -> list[Stage]:
    """Choose whole steps and categories by the gradient, then refine the continuous columns."""
    run = partial(Round, each=1, when=lambda problem: problem.threat.is_table)
    search = partial(TableSearch, smoothing=0.1)
    return [
        run("table: each likely class", search(steps // 10), targets=targets, each=targets),
        run("table: nearest class", search(steps)),
        run("table: restarts", search(steps, restarts), each=0, share=0.5, reach=2),
        run("table: from the best row", local(steps), targets=0, warm=True),
    ]


def _any_direction(restarts: int) -> Stage:
    """An error over several outputs has many local maxima, and each target leads to only one."""
    attack = smooth(10, restarts, start="boundary")
    return Round("restarts in any direction", attack, targets=0, each=1, when=_is_regression)


def _other_rivals(steps: int) -> list[Stage]:
    """From each row's best point, swap one of the k rivals, and follow up the best swaps."""
    run = partial(Round, warm=True, when=lambda problem: isinstance(problem.goal, TopK))
    return [
        run("each change of rivals", local(steps // 10), targets=MOST_TARGETS, each=MOST_TARGETS),
        run("nearest sets of rivals", local(steps), share=1),
    ]


def _one_more_part(steps: int, targets: int) -> list[Stage]:
    """Try to add each label or pixel that is still right to those that are wrong."""
    attack = smooth(steps)
    run = partial(Round, "one more part", attack, targets, each=targets, when=_counts_few_parts)
    return [run(), run(among=Among.PAYING, warm=True)]


def _fine_steps(steps: int) -> Stage:
    """APGD's steps under L1 stay too long to balance several rivals, or to reach a summit."""

    def applies(problem: Problem) -> bool:
        return isinstance(problem.threat, L1) and not problem.goal.classifies

    return Round("L1: fine steps", smooth(steps), each=1, share=3, warm=True, when=applies)


def _is_regression(problem: Problem) -> bool:
    return isinstance(problem.goal, Regression)


def _counts_few_parts(problem: Problem) -> bool:
    counts = isinstance(problem.goal, Parts) and problem.goal.has_metric
    return counts and math.prod(problem.rows.aim.y.shape[1:]) <= FEW_PARTS


def _has_given_targets(problem: Problem) -> bool:
    return problem.goal.classifies and not problem.goal.steerable


def _black_box(queries: int, share: float) -> list[Stage]:
    """Go on from the best points with scores alone, on twice as many rows while that pays."""

    def deterministic(problem: Problem) -> bool:  # One draw cannot tell a gain from luck.
        return not problem.model.stochastic

    run = partial(Round, "black box", Square(queries), targets=0, warm=True, when=deterministic)
    more = [run(share=share * 2**n, among=Among.PAYING) for n in range(1, _BLACK_BOX_RUNS)]
    return [run(share=share), *more]


PRESETS: dict[str, list[Stage]] = {
    "quick": [
        Round("untargeted", smooth(10), targets=0, each=1),
        Round("each likely class", smooth(5), targets=3, each=3),
        Round("longer runs", smooth(20), share=0.5, reach=1),
        *_special_cases(100),
        *_tables(20, targets=9, restarts=1),
    ],
    "standard": [
        Round("untargeted", smooth(10), targets=0, each=1),
        Round("each likely class", smooth(2), targets=9, each=9),
        Round("nearest classes", smooth(8), each=1, share=3, reach=2),
        Round("longer runs", smooth(30), share=1.5, reach=2),
        Round("longer runs, less smoothing", sharp(60), share=0.5, reach=2),
        _again("longer runs, more smoothing", blurred(60)),
        Round("longest runs", smooth(100), share=0.25, reach=2),
        _again("longest runs, small steps", local_smooth(100)),
        Round("restarts, small steps", local(60, 8), share=0.1, reach=2),
        _again("restarts, small smoothed steps", local_smooth(60, 8)),
        *_other_rivals(100),
        _fine_steps(100),
        *_one_more_part(50, targets=9),
        *_special_cases(100),
        *_tables(50, targets=9, restarts=4),
        *_black_box(500, 0.1),
        _any_direction(32),
    ],
    "thorough": [
        Round("untargeted", smooth(30), targets=0, each=1),
        Round("each likely class", smooth(30), targets=19, each=19),
        Round("longer runs, less smoothing", sharp(100), each=1, share=4, reach=4),
        _again("longer runs", smooth(100), each=1),
        _again("longer runs, more smoothing", blurred(100), each=1),
        Round("restarts", sharp(100, 16), share=2, reach=4),
        _again("restarts, small steps", local(100, 16)),
        _again("restarts, small smoothed steps", local_smooth(100, 16)),
        Round("more restarts, small steps", local(100, 64), share=1.5, reach=4),
        _again("more restarts, small smoothed steps", local_smooth(100, 64)),
        *_other_rivals(500),
        _fine_steps(300),
        *_one_more_part(200, targets=19),
        *_special_cases(300),
        *_tables(100, targets=19, restarts=16),
        *_black_box(5000, 0.5),
        _any_direction(128),
    ],
}
"""Each is stronger than the one before."""
AUTOATTACK = "autoattack"
NAMED = PRESETS | {AUTOATTACK: ensemble.STANDARD}


def read_stages(preset: Any, attacks: Any, presets: Any = NAMED) -> list[Stage]:
    """The stages of a preset's name, of a list of stages, or of the user's own attacks."""
    listed = isinstance(preset, list | tuple) and preset
    if not (listed and all(isinstance(stage, Stage) for stage in listed)):
        if not isinstance(preset, str) or preset not in presets:
            raise InputError(
                f"preset must be one of {list(presets)}, or a list of stages: got {preset!r}."
            )
        listed = presets[preset]
    if attacks is None:
        return list(listed)
    numbered = enumerate(read_attacks(attacks), start=1)
    return [RunAttack(f"{number}. {attack.name}", attack) for number, attack in numbered]


def read_attacks(attacks: Sequence[Attack] | Attack) -> list[Attack]:
    """Accept one attack, or several."""
    listed = list(attacks) if isinstance(attacks, list | tuple) else [attacks]
    if not listed:
        raise InputError("attacks is empty, so every row would survive. Leave it out for a preset.")
    return [require_attack(attack) for attack in listed]


def describe(preset: Any, attacks: Any) -> str:
    """What a report calls the search."""
    if attacks is not None:
        return f"{len(read_attacks(attacks))} given attack(s)"
    return f"the {preset} preset" if isinstance(preset, str) else f"{len(preset)} given stage(s)"
