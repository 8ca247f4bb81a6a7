"""What each part of the standard preset buys, on rows that played no part in choosing it."""

from dataclasses import replace

import jax

import jaxrobust as jrb
from benchmarks import common
from benchmarks.checkpoints import CHECKPOINTS
from jaxrobust.stages import PRESETS, Stage

CHECKPOINT, ROWS, KEYS = CHECKPOINTS["mnist_madry_tiny"], slice(5000, 6000), range(2)
STANDARD = PRESETS["standard"]


def without(*names: str) -> list[Stage]:
    return [stage for stage in STANDARD if not stage.name.startswith(names)]


SEARCHES = {
    "`standard`": (STANDARD, True),
    "No smoothing": (STANDARD, False),
    "One target, not nine": ([STANDARD[0], replace(STANDARD[1], targets=1), *STANDARD[2:]], True),
    "No race after the look at each target": (without("round"), True),
    "No restarts from corners": (without("round 4"), True),
    "No black-box stage": (without("black box"), True),
    "`quick`": (PRESETS["quick"], True),
}


def main() -> None:
    data = common.make_parser(__doc__).parse_args().data
    jrb.use_cpu_cores()
    (model, threat), (x, y) = common.load(CHECKPOINT, data), CHECKPOINT.images(data, ROWS)
    common.print_hardware()
    common.print_header("Search", "Survivors, 2 keys", "Passes")
    for label, (preset, adapt) in SEARCHES.items():
        options = {"preset": preset, "checks": False, "adapt": adapt}
        reports = [
            jrb.evaluate(model, threat, x, y, key=jax.random.key(seed), **options) for seed in KEYS
        ]
        survivors, cost = ", ".join(str(r.counts.n_survivors) for r in reports), reports[0].cost
        common.print_row([label, survivors, f"{cost.forwards + cost.backwards:,}"])


if __name__ == "__main__":
    main()
