"""What each part of the standard preset buys, on rows that played no part in choosing it."""

from unittest import mock

import jax
from jaxrobust.api.presets import PRESETS

import jaxrobust as jrb
from benchmarks import common
from benchmarks.checkpoints import CHECKPOINTS

CHECKPOINT, ROWS, KEYS = CHECKPOINTS["mnist_madry_tiny"], slice(5000, 6000), range(2)
STANDARD = PRESETS["standard"]
SEARCHES = {
    "`standard`": (STANDARD, True),
    "No smoothing": (STANDARD, False),
    "One target, not nine": (STANDARD._replace(targets=1), True),
    "No race after the look at each target": (STANDARD._replace(rounds=()), True),
    "No restarts from corners": (STANDARD._replace(rounds=STANDARD.rounds[:2]), True),
    "No black-box stage": (STANDARD._replace(black_box_share=0), True),
    "`quick`": (PRESETS["quick"], True),
}


def main() -> None:
    data = common.make_parser(__doc__).parse_args().data
    jrb.use_cpu_cores()
    (model, threat), (x, y) = common.load(CHECKPOINT, data), CHECKPOINT.images(data, ROWS)
    common.print_hardware()
    common.print_header("Search", "Survivors, 2 keys", "Passes")
    for label, (preset, adapt) in SEARCHES.items():
        with mock.patch.dict(PRESETS, standard=preset):
            reports = [
                jrb.evaluate(
                    model, threat, x, y, key=jax.random.key(seed), checks=False, adapt=adapt
                )
                for seed in KEYS
            ]
        survivors, cost = ", ".join(str(r.counts.n_survivors) for r in reports), reports[0].cost
        common.print_row([label, survivors, f"{cost.forwards + cost.backwards:,}"])


if __name__ == "__main__":
    main()
