"""`check_gradient` on sound wrappers and on planted faults: its verdicts, its passes, its time."""

import collections
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np

import jaxrobust as jrb
from benchmarks import common, trained
from benchmarks.checkpoints import CHECKPOINTS
from examples import imagenet_resnet18 as resnet18
from jaxrobust.transforms.precision import emulate_matmuls

Fault = Callable[[np.ndarray, np.random.Generator], np.ndarray]

PRECISIONS = {"tf32": "tensorfloat32", "bfloat16": "bfloat16"}


def one_entry_nan(g: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    g.flat[rng.integers(g.size)] = np.nan
    return g


def region_zeroed(g: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    half = g.shape[1] // 2
    top, left = rng.integers(2, size=2) * half
    g[:, top : top + half, left : left + half] = 0
    return g


def channel_negated(g: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    g[..., rng.integers(3)] *= -1
    return g


def noise_added(g: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    size = np.sqrt(np.mean(g**2, axis=(1, 2, 3), keepdims=True))
    return g + 0.5 * size * rng.standard_normal(g.shape[1:])


FAULTS: dict[str, tuple[str, Fault]] = {
    "detached": ("zero", lambda g, rng: 0 * g),
    "one NaN": ("non_finite", one_entry_nan),
    "flattened": ("shape", lambda g, rng: g.reshape(len(g), -1)),
    "height and width swapped": ("layout", lambda g, rng: g.swapaxes(1, 2)),
    "negated": ("sign", lambda g, rng: -g),
    "mean over the batch": ("batch_mean", lambda g, rng: g / len(g)),
    "constant factor": ("scale", lambda g, rng: g * rng.choice([0.25, 0.3081, 0.8, 2, 255])),
    "rows mixed": ("row_coupling", lambda g, rng: g - 0.5 * g.mean(0)),
    "a quarter zeroed": ("mismatch", region_zeroed),
    "noise added": ("mismatch", noise_added),
}
COLOUR_FAULTS: dict[str, tuple[str, Fault]] = {
    "BGR": ("layout", lambda g, rng: g[..., ::-1]),
    "NCHW, reshaped": ("layout", lambda g, rng: g.transpose(0, 3, 1, 2).reshape(g.shape)),
    "per-channel factor": ("scale", lambda g, rng: g * rng.permutation([0.2, 0.3, 0.45])),
    "a channel negated": ("mismatch", channel_negated),
}


def subjects(data: Path) -> Iterator[tuple[str, jrb.Model, np.ndarray, np.ndarray]]:
    for name, checkpoint in CHECKPOINTS.items():
        if name != "mnist_abs_binary_cnn":  # Its gradient really is zero.
            yield name, common.load(checkpoint, data)[0], *checkpoint.images(data, slice(200))
    mnist = CHECKPOINTS["mnist_abs_cnn"].images(data, slice(200))
    yield "transformer", trained.trained(trained.Transformer(), data), *mnist
    model = jrb.from_nnx(resnet18.pretrained())
    yield "resnet18.a1_in1k", model, *resnet18.photographs(data / "imagenet_64.npz")


@jax.jit
def true_gradient(model: jrb.Model, x: jax.Array, y: jax.Array) -> jax.Array:
    return jax.grad(lambda x: jrb.cross_entropy(model(x), y).sum())(x)


@jax.jit
def forward(model: jrb.Model, x: jax.Array) -> jax.Array:
    return model(x)


def seconds_per_pass(model: jrb.Model, x: np.ndarray) -> float:
    """The time of one forward pass, at the best batch size."""
    best = np.inf
    for batch in (8, 32) if x[0].size > 10_000 else (8, 32, 64, 128, 200):
        runs = [
            common.timed(lambda b=batch: [forward(model, x[:b]) for _ in range(4)])
            for _ in range(4)
        ]
        best = min(best, statistics.median(seconds for _, seconds in runs[1:]) / (4 * batch))
    return best


def measure(
    name: str, model: jrb.Model, x: np.ndarray, y: np.ndarray, seeds: range
) -> collections.Counter[str]:
    tally: collections.Counter[str] = collections.Counter()
    passes, seconds = [], []
    for seed in range(seeds.start, seeds.start + 5 * len(seeds)):
        options = {"key": jax.random.key(seed), "bounds": (0, 1) if seed % 2 else None}
        check, elapsed = common.timed(lambda o=options: jrb.check_gradient(model, x, y, **o))
        tally.update(["sound", f"sound {check.verdict}"])
        passes.append(check.evidence["forwards"])
        seconds.append(elapsed)
    ratio = statistics.median(np.divide(seconds, passes)[1:]) / seconds_per_pass(model, x)

    misses = []
    for label, (cause, fault) in (FAULTS | (COLOUR_FAULTS if x.shape[-1] == 3 else {})).items():
        for seed in seeds:

            def faulty(
                x: np.ndarray, y: np.ndarray, fault: Fault = fault, seed: int = seed
            ) -> np.ndarray:
                return fault(np.array(true_gradient(model, x, y)), np.random.default_rng(seed))

            options = {"key": jax.random.key(seed), "bounds": (0, 1) if seed % 2 else None}
            check = jrb.check_gradient(model, x, y, loss_gradient=faulty, **options)
            tally.update(["faulty", f"faulty {check.verdict}"] + ["named"] * (check.cause == cause))
            if check.cause != cause:
                misses.append(f"{label}: {check.cause or check.verdict}")
    common.print_row(
        [
            f"`{name}`",
            f"{tally['sound pass']} of {tally['sound']}",
            f"{tally['faulty fail']} of {tally['faulty']}",
            "; ".join([str(tally["named"]), *misses]),
            f"{min(passes)} to {max(passes)}",
            f"{statistics.median(seconds[1:]):.3f} s",
            f"{ratio:.2f}",
        ]
    )
    return tally


def main() -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument(
        "--seeds", type=int, default=3, help="for each fault; 5 times as many if sound"
    )
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--skip", nargs="*", default=[], help="models to leave out")
    parser.add_argument("--matmuls", choices=PRECISIONS, help="round their operands to this")
    arguments = parser.parse_args()
    common.print_hardware()
    common.print_header(
        "Model",
        "Sound, passed",
        "Faulty, failed",
        "Right cause",
        "Passes",
        "Warm time",
        "Over its passes",
    )
    total: collections.Counter[str] = collections.Counter()
    for name, model, x, y in subjects(arguments.data):
        seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
        if arguments.matmuls:
            model = emulate_matmuls(model, PRECISIONS[arguments.matmuls])
        if name not in arguments.skip:
            total += measure(name, model, x, y, seeds[:1] if x[0].size > 10_000 else seeds)
    print(
        f"\n{total['sound']} sound: {total['sound fail']} failed, {total['sound inconclusive']} "
        f"inconclusive. {total['faulty']} faulty: {total['faulty pass']} passed, "
        f"{total['faulty inconclusive']} inconclusive, {total['named']} with the right cause."
    )


if __name__ == "__main__":
    main()
