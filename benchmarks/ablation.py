"""What each part of the standard preset buys, and what other published attacks' ideas would.

The rows played no part in choosing the preset.
"""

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


SEARCHES: dict[str, dict[str, Any]] = {
    "`standard`": {},
    "No smoothing": {"adapt": False},
    "One target, not nine": {
        "preset": changed(lambda stage: replace(stage, targets=min(stage.targets, 1)))
    },
    "No row dropped as out of reach": {
        "preset": changed(lambda stage: replace(stage, reach=np.inf))
    },
    "No rounds after the nearest targets": {"preset": without("round")},
    "No restarts from corners": {"preset": without("round 4")},
    "No black-box stage": {"preset": without("black box")},
    "With PMA's loss": {"preset": attacking(loss=probability_margin)},
    "With ACG's direction": {"preset": attacking(momentum=None, optimiser=conjugate_signs())},
    "MM alone: 20 steps towards 3 targets": {"attacks": jrb.APGD(20, targets=3, loss="margin")},
    "`quick`": {"preset": "quick"},
}


def main() -> None:
    data = common.make_parser(__doc__).parse_args().data
    jrb.use_cpu_cores()
    common.print_hardware()
    titles = ([f"`{name}`: survivors", "Passes"] for name, *_ in CASES)
    common.print_header("Search", *(title for pair in titles for title in pair))
    for label, options in SEARCHES.items():
        cells = []
        for name, eps, rows in CASES:
            checkpoint = CHECKPOINTS[name]
            given = common.load(checkpoint, data)[0], jrb.Linf(eps), *checkpoint.images(data, rows)
            reports = [
                jrb.evaluate(*given, key=jax.random.key(seed), checks=False, **options)
                for seed in KEYS
            ]
            survivors = ", ".join(str(report.counts.n_survivors) for report in reports)
            cells += [survivors, f"{reports[0].cost.passes:,}"]
        common.print_row([label, *cells])


if __name__ == "__main__":
    main()
