"""What each part of the standard preset buys, and what other published attacks' ideas would.

The rows played no part in choosing the preset.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxrobust as jrb
from benchmarks import common
from benchmarks.checkpoints import CHECKPOINTS
from jaxrobust.stages import PRESETS, Stage

CASES = (
    ("mnist_madry_tiny", 0.3, slice(5000, 5500)),
    ("cifar10_resnet2b_linf", 8 / 255, slice(300)),
)
KEYS, STANDARD = range(2), PRESETS["standard"]


def without(*names: str) -> list[Stage]:
    return [stage for stage in STANDARD if not stage.name.startswith(names)]


def changed(change: Callable[[Any], Stage]) -> list[Stage]:
    """With a change to each round of PGD."""
    return [change(each) if isinstance(each.attack, jrb.PGD) else each for each in STANDARD]


def attacking(**settings: Any) -> list[Stage]:
    return changed(lambda stage: replace(stage, attack=stage.attack.replace(**settings)))


def probability_margin(logits: jax.Array, y: jax.Array, target: Any = None) -> jax.Array:
    """PMA's loss (arXiv 2411.15210)."""
    return jrb.margin(jax.nn.softmax(logits), y, target)


def conjugate_signs() -> optax.GradientTransformation:
    """ACG's direction (Yamamura et al. 2022): the sign of Hestenes and Stiefel's."""

    def update(gradient: jax.Array, state: Any, _: Any) -> tuple[jax.Array, Any]:
        last, direction = state
        beta = jnp.vdot(gradient, gradient - last) / jnp.vdot(direction, gradient - last)
        direction = jnp.nan_to_num(beta, posinf=0, neginf=0) * direction - gradient
        return jnp.sign(direction), (gradient, direction)

    return optax.GradientTransformation(lambda x: (0 * x, 0 * x), update)


def with_diverse_starts(model: jrb.Model) -> list[Stage]:
    """The starts that A3 builds on (Tashiro et al. 2020): two steps along random logits.

    Those steps are not counted among the passes, which favours them.
    """

    class DiversePGD(jrb.PGD):
        def init(self, threat: jrb.Threat, origin: jax.Array, key: jax.Array) -> Any:
            def along(x: jax.Array) -> jax.Array:
                logits = model(x[None])[0]
                return logits @ jax.random.uniform(direction_key, logits.shape, minval=-1)

            start_key, direction_key = jax.random.split(key)
            state = super().init(threat, origin, start_key)
            for _ in range(2):
                move = threat.radius(origin) * threat.steepest(jax.grad(along)(state.x))
                state = state._replace(x=threat.project(state.x + move, origin))
            return state

    return changed(lambda stage: replace(stage, attack=DiversePGD(**stage.attack.settings())))


def searches(model: jrb.Model) -> dict[str, dict[str, Any]]:
    one_target = changed(lambda stage: replace(stage, targets=min(stage.targets, 1)))
    every_row = changed(lambda stage: replace(stage, reach=np.inf))
    return {
        "`standard`": {},
        "No smoothing": {"adapt": False},
        "One target, not nine": {"preset": one_target},
        "No row dropped as out of reach": {"preset": every_row},
        "No rounds after the nearest targets": {"preset": without("long", "restarts")},
        "No restarts from corners": {"preset": without("restarts")},
        "No black-box stage": {"preset": without("black box")},
        "With PMA's loss": {"preset": attacking(loss=probability_margin)},
        "With ACG's direction": {"preset": attacking(momentum=None, optimiser=conjugate_signs())},
        "With starts spread over the logits": {"preset": with_diverse_starts(model)},
        "MM alone: 20 steps towards 3 targets": {"attacks": jrb.APGD(20, targets=3, loss="margin")},
        "`quick`": {"preset": "quick"},
    }


def main() -> None:
    data = common.make_parser(__doc__).parse_args().data
    jrb.use_cpu_cores()
    common.print_hardware()
    table: dict[str, list[str]] = defaultdict(list)
    for name, eps, rows in CASES:
        model = common.load(CHECKPOINTS[name], data)[0]
        given = model, jrb.Linf(eps), *CHECKPOINTS[name].images(data, rows)
        for label, options in searches(model).items():
            reports = [
                jrb.evaluate(*given, key=jax.random.key(seed), checks=False, **options)
                for seed in KEYS
            ]
            survivors = ", ".join(str(report.counts.n_survivors) for report in reports)
            table[label] += [survivors, f"{reports[0].cost.passes:,}"]
    titles = ([f"`{name}`: survivors", "Passes"] for name, *_ in CASES)
    common.print_header("Search", *(title for pair in titles for title in pair))
    for label, cells in table.items():
        common.print_row([label, *cells])


if __name__ == "__main__":
    main()
