"""The presets of `evaluate` and `measure`. Each is a list of stages, to read and to extend."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import optax

from jaxrobust.attacks import MIM, PGD, Attack, Shor, SigmaZero, Square, TableSearch
from jaxrobust.attacks.base import require_attack
from jaxrobust.core.problem import Problem
from jaxrobust.core.search import MOST_TARGETS
from jaxrobust.errors import InputError
from jaxrobust.objectives.custom import Goal
from jaxrobust.objectives.losses import margin
from jaxrobust.objectives.parts import FEW_PARTS, Parts
from jaxrobust.objectives.regression import Regression
from jaxrobust.objectives.top_k import TopK
from jaxrobust.stages import ensemble
from jaxrobust.stages.bandit import Bandit, Setting
from jaxrobust.stages.round import Among, Round
from jaxrobust.stages.stage import RunAttack, Stage
from jaxrobust.threats import L0, L1, L2, Linf

# Long smoothed steps find the widest basin from any start. Short steps from a corner stay in the
# basin where they began.
smooth = partial(PGD, step_size=2, decay=1, momentum=0.5, smoothing=0.1)
local = partial(smooth, step_size=0.3, start="boundary", smoothing=0.005)
brisk = partial(smooth, momentum=0.1)
cornered = partial(brisk, start="boundary", smoothing=0.03)

_BLACK_BOX_RUNS = 5
_FEW_FEATURES = 16
_ADAM = optax.adam(1.0, b1=0.8, b2=0.95)


def _restarts(steps: int) -> list[Setting]:
    """Many short runs find more than a few long ones, and most of all from half a good point."""
    return [
        Setting("nearest classes", brisk(steps)),
        Setting("hops", cornered(steps, step_size=0.5), warm=0.5),
        Setting("small hops", cornered(steps, step_size=0.15, smoothing=0.005), warm=0.85),
        Setting("restarts", cornered(steps)),
        Setting("restarts, more smoothing", cornered(steps, smoothing=0.3)),
    ]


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


def _long_runs(budget: float, patience: float) -> Stage:
    """For a surrogate that sharpens at the edges of coarse steps, or a count of many parts."""
    attack = smooth(100, step_size=0.3, momentum=0.7)
    settings = [
        Setting("long runs", attack),
        Setting("long runs", attack),
        Setting("long hops", attack, warm=0.5),
    ]
    return Bandit("long runs", settings, budget, patience, _needs_long_runs)


def _ridges(budget: float, patience: float) -> list[Stage]:
    """Sign steps stall on a kink, where the loss still rises along it.

    A network's own kinks matter only in few dimensions. Those of a user's loss, such as the least
    of several margins, matter in any number.
    """

    def bandit(attack: Attack, when: Callable[[Problem], bool]) -> Stage:
        return Bandit("ridges", [Setting("along ridges", attack)] * 2, budget, patience, when)

    adam = PGD(120, step_size=0.3, decay=1, optimiser=_ADAM)
    return [bandit(Shor(120), _has_few_features), bandit(adam, _has_users_loss_in_a_box)]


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


def _needs_long_runs(problem: Problem) -> bool:
    has_surrogate = problem.repaired is not None or problem.survey(problem.guide).bpda_stages > 0
    counts_parts = isinstance(problem.goal, Parts) and problem.goal.has_metric
    return has_surrogate or (counts_parts and not _counts_few_parts(problem))


def _has_few_features(problem: Problem) -> bool:
    is_convex = isinstance(problem.threat, Linf | L2) and not problem.threat.is_discrete
    is_small = 1 < math.prod(problem.rows.x.shape[1:]) <= _FEW_FEATURES
    return is_convex and is_small and not problem.model.stochastic


def _has_users_loss_in_a_box(problem: Problem) -> bool:
    suits = isinstance(problem.goal, Goal) and isinstance(problem.threat, Linf)
    return suits and not (problem.model.stochastic or _has_few_features(problem))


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


_FIRST_LOOK: list[Stage] = [
    Round("untargeted", brisk(5), targets=0, each=1),
    # One step ranks the classes as well as a whole run does, and their logits alone do not.
    Round("each likely class", brisk(1, start="clean"), targets=9, each=9),
]
PRESETS: dict[str, list[Stage]] = {
    "quick": [
        *_FIRST_LOOK,
        Bandit("restarts", _restarts(10)[:2], budget=30, patience=2_000),
        *_special_cases(100),
        *_tables(20, targets=9, restarts=1),
    ],
    "standard": [
        *_FIRST_LOOK,
        Bandit("restarts", _restarts(15), budget=400, patience=40_000),
        _long_runs(budget=400, patience=100_000),
        *_ridges(budget=2_000, patience=1_000_000),
        *_other_rivals(100),
        _fine_steps(100),
        *_one_more_part(50, targets=9),
        *_special_cases(100),
        *_tables(50, targets=9, restarts=4),
        *_black_box(250, 0.09),
        _any_direction(32),
    ],
    "thorough": [
        Round("untargeted", smooth(30), targets=0, each=1),
        Round("each likely class", smooth(30), targets=19, each=19),
        Bandit("restarts", _restarts(30), budget=10_000, patience=30_000_000),
        _long_runs(budget=5_000, patience=30_000_000),
        *_ridges(budget=20_000, patience=100_000_000),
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
