"""Certificates on published checkpoints, beside a solver's verdicts and published figures.

python -m benchmarks.certificates DATA [exact] [resnet] [smoothing]
"""

import json
from pathlib import Path

import jax
import numpy as np
from scipy import special

import jaxrobust as jrb
from benchmarks.checkpoints import CHECKPOINTS
from benchmarks.common import (
    load,
    make_parser,
    peak_bytes,
    print_hardware,
    print_header,
    print_row,
    timed,
)
from jaxrobust.statistics import interval, lower_bound

PUBLISHED_CROWN = {1: 0.5716, 2: 0.2688}
"""For ResNet-2B on all 10,000 rows, by eps in 255ths (Wang, Zhang, Xu et al. 2021)."""
FIXED_DRAWS, ALPHA = 100_000, 0.001


def by_crown(found: jrb.Certificates) -> int:
    return found.counts["intervals"] + found.counts["CROWN"]


def exact(data: Path) -> None:
    truth = json.loads((data / "ground_truth.json").read_text())
    print_header("Case", "Rows", "CROWN", "certify", "Robust", "False", "Seconds", "Peak GB")
    for name in ("mnist_wong_kolter_linf01", "mnist_madry_tiny"):
        known = truth[name]
        rows = known.get("mip_unsafe", list(range(500)))
        broken = np.isin(rows, known.get("not_robust", rows))
        given = *load(CHECKPOINTS[name], data), *CHECKPOINTS[name].images(data, rows)
        found, seconds = timed(lambda given=given: jrb.certify(*given))
        counts = by_crown(found), found.certified.sum(), np.sum(~broken)
        false = np.sum(found.certified & broken)
        print_row([name, len(rows), *counts, false, f"{seconds:.0f}", f"{peak_bytes() / 1e9:.2f}"])


def resnet(data: Path) -> None:
    checkpoint = CHECKPOINTS["cifar10_resnet2b_linf"]
    model = load(checkpoint, data)[0]
    x, y = checkpoint.images(data, slice(1000))
    print_header("eps", "Published CROWN", "CROWN", "95% interval", "certify", "Seconds")
    for steps, published in PUBLISHED_CROWN.items():
        threat = jrb.Linf(steps / 255)
        found, seconds = timed(lambda threat=threat: jrb.certify(model, threat, x, y))
        crown = by_crown(found)
        limits = "{:.1%} to {:.1%}".format(*interval(crown, len(x)))
        shares = f"{published:.2%}", f"{crown / len(x):.1%}", limits, f"{found.accuracy:.1%}"
        print_row([f"{steps}/255", *shares, f"{seconds:.0f}"])


def smoothing(data: Path) -> None:
    """A linear model of MNIST's first 1,000 rows, whose smoothed radii are known exactly."""
    x, digits = CHECKPOINTS["mnist_madry_tiny"].images(data, slice(1000))
    x, y = x.reshape(len(x), -1), digits % 2
    x = (x - x.mean(0)) @ np.linalg.svd(x - x.mean(0), full_matrices=False)[2][:16].T
    weights = np.linalg.lstsq(x, 2.0 * y - 1)[0].astype(np.float32)
    model = jrb.from_function(lambda w, x: x @ w, weights, output="binary_logit")
    true = np.maximum((2 * y - 1) * (x @ weights) / np.linalg.norm(weights), 0)
    print_header("sigma", "alpha", "Radii too large, of 1,000", "Mean draws")
    for alpha in (0.2, ALPHA):
        found = jrb.certify_smoothed(model, x, y, sigma=1.0, key=0, alpha=alpha)
        print_row([1.0, alpha, np.sum(found.radius > true), f"{found.draws.mean():,.0f}"])

    fixed = fixed_radii(model, x, y, sigma=1.0)
    print()
    print_header("Radius", "Certified: fixed draws", "Ours", "Same decision", "Share of the draws")
    for radius in (0.5, 1.0, 2.0, 3.0):
        found = jrb.certify_smoothed(model, x, y, sigma=1.0, key=0, radius=radius)
        ours, theirs = found.radius >= radius, fixed >= radius
        shares = (
            theirs.mean(),
            ours.mean(),
            np.mean(ours == theirs),
            found.draws.mean() / FIXED_DRAWS,
        )
        print_row([radius, *(f"{share:.1%}" for share in shares)])


def fixed_radii(model: jrb.Model, x: np.ndarray, y: np.ndarray, sigma: float) -> np.ndarray:
    """Cohen et al.'s procedure, on draws of its own."""

    @jax.jit
    def votes(point: jax.Array, label: jax.Array, key: jax.Array) -> jax.Array:
        noise = sigma * jax.random.normal(key, (FIXED_DRAWS, *point.shape))
        return (model(point + noise).argmax(1) == label).sum()

    keys = jax.random.split(jax.random.key(1), len(x))
    shares = [
        lower_bound(int(votes(*row)), FIXED_DRAWS, ALPHA) for row in zip(x, y, keys, strict=True)
    ]
    return sigma * np.maximum(special.ndtri(shares), 0)


PARTS = {part.__name__: part for part in (exact, resnet, smoothing)}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    options = parser.parse_args()
    print_hardware()
    for name in options.parts:
        PARTS[name](options.data)
        print()


if __name__ == "__main__":
    main()
