"""Adds a report of each kind in today's format to `tests/saved`. The older ones are never changed.

Run it once for each new format version, as `python -m tests.make_saved`.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxrobust as jrb
from jaxrobust.reports.saved import VERSION
from tests.models import KEY, affine, linear, linear_params

FOLDER = Path(__file__).parent / "saved"
MODEL, X, Y = linear(classes=3, shape=(2, 2, 3), rows=8)
THREAT = jrb.Linf(0.03)
DETECTOR = jrb.Detector(lambda x: x.mean((1, 2, 3)), 0.55)
NOISY = jrb.from_function(
    lambda w, x, key: affine(w, jnp.round(32 * x + jax.random.normal(key, x.shape)) / 32),
    linear_params(3),
    stochastic=True,
)


def masked_mean(x, context):
    return (x.mean((2, 3)) * context["mask"]).sum(1) / context["lengths"][0]


SEQUENCE = jrb.from_function(masked_mean)
LENGTHS = np.int32([1, 2, 2, 1, 2, 2, 2, 1])
CONTEXT = {"mask": np.arange(2) < LENGTHS[:, None], "lengths": (LENGTHS,)}
RADII = np.linspace(0.01, 0.08, len(X), dtype=np.float32)
OWN_LIMITS = jrb.Linf(jrb.PerRow(RADII), None, jrb.PerRow(CONTEXT["mask"][..., None, None]))
VALUES = masked_mean(X, CONTEXT).astype(np.float32) + 0.1

TABLE = jrb.Linf([1, 1, 1, 2], (0, [1, 1, 1, 9]), levels=[0, 0, 0, 10], one_hot=[[0, 1, 2]])
RECORDS = np.float32(np.c_[np.eye(3)[np.arange(8) % 3], [0, 1, 2, 3, 6, 7, 8, 9]])
SCORECARD = jrb.from_function(lambda x: x @ np.float32([0, 1, -1, 1]) - 4.5, output="binary_logit")


def reports():
    data, quick = (X, Y), {"key": KEY, "preset": "quick"}
    oracle = jrb.Oracle(lambda x: affine(linear_params(3), x), output="logits", version="v1")
    found = jrb.evaluate(MODEL, THREAT, *data, key=KEY)
    yield "evaluation", found
    yield (
        "withheld",
        jrb.evaluate(MODEL, THREAT, *data, key=KEY, checks=False, goal=jrb.Targeted((Y + 1) % 3)),
    )
    yield "defended", jrb.evaluate(NOISY, THREAT, *data, detector=DETECTOR, **quick)
    yield "minimum", jrb.minimum_perturbation(MODEL, jrb.L2(np.inf, mask=[1, 1, 0]), *data, key=KEY)
    yield "audit", jrb.audit(MODEL, THREAT, *data, found.examples.x_adv)
    yield "query", jrb.evaluate_queries(oracle, THREAT, *data, key=KEY, budget=30)
    yield "transfer", jrb.evaluate_transfer(oracle, MODEL, THREAT, *data, key=KEY, budget=5)
    yield (
        "sweep",
        jrb.sweep(jrb.PGD(), {"steps": [1, 9], "start": ["clean"]}, MODEL, THREAT, *data, key=KEY),
    )
    yield "union", jrb.evaluate(MODEL, [jrb.Linf(0.012), jrb.L2(0.04)], *data, **quick)
    yield (
        "metric",
        jrb.evaluate(
            SEQUENCE, OWN_LIMITS, X, VALUES, context=CONTEXT, goal=jrb.Regression(), **quick
        ),
    )
    yield "table", jrb.evaluate(SCORECARD, TABLE, RECORDS, np.arange(8) // 4, **quick)


if __name__ == "__main__":
    (FOLDER / f"v{VERSION}").mkdir(parents=True)
    for name, report in reports():
        report.save(FOLDER / f"v{VERSION}" / name)
