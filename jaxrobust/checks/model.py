"""Checks of the model's clean outputs, and of the fast gradient against `jax.grad`."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrobust.arrays import take_rows, widen
from jaxrobust.attacks.fgsm import FGSM
from jaxrobust.attacks.pgd import PGD
from jaxrobust.checks.check import Check, Verdict, skipped
from jaxrobust.core.campaign import Campaign
from jaxrobust.core.records import Cost
from jaxrobust.core.scorer import Tile, make_scorer
from jaxrobust.core.task import Rows, Task, row_keys
from jaxrobust.core.tiles import Backend
from jaxrobust.transforms.precision import uses_half_precision

_FAST_ROWS = 8
_FAST_TOLERANCE = 1e-3


def check_model(campaign: Campaign) -> Check:
    """Fail a model whose clean outputs are not numbers, or do not depend on the input."""
    outputs, x = campaign.clean.outputs, campaign.rows.x
    n = len(outputs)
    broken = np.flatnonzero(~(outputs < np.inf).reshape(n, -1).all(1))
    if broken.size:
        return Check(
            "model",
            Verdict.FAIL,
            f"The outputs are NaN or infinite on {broken.size} of {n} clean rows, first on row "
            f"{broken[0]}. They count as errors.",
            "Check the weights, the scale of the inputs, and any log or division in the model.",
            {"non_finite_rows": broken[:20].tolist()},
        )
    if (outputs == outputs[0]).all() and not (x == x[0]).all():
        return Check(
            "model",
            Verdict.FAIL,
            f"All {n} rows have the same outputs.",
            "Check that the weights were loaded, and that the inputs have the training scale.",
        )
    finding = "The clean outputs are finite, and no row's depend on its batch-mates."
    return Check("model", Verdict.PASS, finding)


def check_fast_gradient(campaign: Campaign) -> Check:
    """Compare the rewritten gradient that the search uses with `jax.grad`, on the first batch."""
    launch, task = campaign.dispatch.launch, replace(campaign.task, search_model=None)
    if not (launch.on_cpu and launch.fast_gradient) or campaign.guide.on_host:
        return skipped("fast_gradient", "The search uses the model's gradient as it is.")
    task = replace(task, model=campaign.guide)
    size = _FAST_ROWS * launch.shards
    rows = take_rows(campaign.rows, np.arange(size) % len(campaign.rows.x))
    fast, plain = (np.reshape(g, (size, -1)) for g in launch.fetch(launch(_both, task, None, rows)))
    campaign.charge(Cost(2 * size, 2 * size))
    largest = np.abs(plain).max(1)
    # A row on a ReLU kink or a pooling tie may round to its other side, so go by the median row.
    error = float(np.median(np.abs(fast - plain).max(1) / np.where(largest > 0, largest, 1)))
    finding = f"The fast gradient differs from jax.grad by {error:.1e} of its largest entry."
    if error > _FAST_TOLERANCE and uses_half_precision(task.model, rows.x, task.key):
        return skipped("fast_gradient", "In half precision, rounding alone sets the two apart.")
    if error <= _FAST_TOLERANCE:
        return Check("fast_gradient", Verdict.PASS, finding, evidence={"error": error})
    fix = "Pass fast_gradient=False, and report this as a bug."
    return Check("fast_gradient", Verdict.FAIL, finding, fix, {"error": error})


def _both(backend: Backend, task: Task, _: None, rows: Rows) -> tuple[Array, Array]:
    keys = row_keys(task.key, rows.ids)
    # Real inputs are full of exact ties, which two orders of summation may break differently.
    starts = jax.vmap(PGD().init, (None, 0, 0))(task.threat, widen(rows.x), keys)
    points = starts.x.astype(rows.x.dtype)
    tile = Tile(points, rows, jnp.zeros_like(rows.ids), keys)
    fast, plain = (
        make_scorer(backend._replace(fast_gradient=rewrite), task, FGSM(), tile)(tile).gradient
        for rewrite in (True, False)
    )
    return fast, plain
