"""A sweep of 64 numeric settings beside single warm runs, and `tune` beside the whole grid."""

import itertools
from pathlib import Path

import jax

import jaxrobust as jrb
from benchmarks import common
from benchmarks.checkpoints import CHECKPOINTS, Checkpoint

GRID = {
    "steps": (5, 10, 20, 40),
    "step_size": (0.1, 0.25, 1.0, 2.0),
    "restarts": (1, 2),
    "start": ("uniform", "boundary"),
}
CASES = {"mnist_madry_tiny": 256, "mnist_wong_kolter_linf01": 256, "cifar10_resnet2b_linf": 256}


def measure(checkpoint: Checkpoint, data: Path, rows: int, compiles: list[str]) -> None:
    (model, threat), (x, y) = common.load(checkpoint, data), checkpoint.images(data, slice(rows))
    attack, key = jrb.PGD(decay=1, loss=jrb.margin), jax.random.key(0)
    each = [
        attack.replace(**dict(zip(GRID, v, strict=True))) for v in itertools.product(*GRID.values())
    ]
    compiles.clear()
    jrb.sweep(attack, {"steps": [1]}, model, threat, x, y, key=key)
    for_one = len(compiles)
    full, seconds = common.timed(lambda: jrb.sweep(attack, GRID, model, threat, x, y, key=key))
    further = len(compiles) - for_one
    jrb.run(attack, model, threat, x, y, key=key)
    _, single = common.timed(lambda: [jrb.run(one, model, threat, x, y, key=key) for one in each])
    tuned = jrb.tune(model, threat, x, y, key=key, attack=attack, grid=GRID)
    flips = full.flipped.sum(1)
    common.print_row(
        [
            f"`{checkpoint.name}`, {rows}",
            further,
            f"{seconds / len(each):.3f} s",
            f"{single / len(each):.3f} s",
            f"{full.counts.n_flipped}, {flips.max()}",
            f"{tuned.counts.n_flipped}, {flips[tuned.best]}",
            f"{tuned.cost.passes / full.cost.passes:.3f}",
        ]
    )


def main() -> None:
    data = common.make_parser(__doc__).parse_args().data
    jrb.use_cpu_cores()
    compiles: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compiles.extend(
            [event] * event.endswith("backend_compile_duration")
        )
    )
    common.print_hardware()
    common.print_header(
        "Checkpoint, rows",
        "Compiles after the first setting",
        "`sweep`, a setting",
        "Warm `run`",
        "Grid's flips: all, best setting",
        "`tune`'s",
        "Its share of the passes",
    )
    for name, rows in CASES.items():
        measure(CHECKPOINTS[name], data, rows, compiles)


if __name__ == "__main__":
    main()
