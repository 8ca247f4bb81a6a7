"""`certify_smoothed`: certified L2 radii for a model of any size, by randomised smoothing."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

from jaxrobust.api.certify import read_classes
from jaxrobust.arrays import as_key, count, setting, take_rows, widen
from jaxrobust.certificates.scores import as_given, scores
from jaxrobust.certificates.sequential import BLOCK, StoppingRule
from jaxrobust.core.rows import read_ids
from jaxrobust.core.screening import differs
from jaxrobust.errors import InputError
from jaxrobust.models.context import first_row, read_context
from jaxrobust.models.model import Model, require_model
from jaxrobust.reports.smoothed import SmoothedCertificates
from jaxrobust.runtime.meshes import on_the_host
from jaxrobust.threats.inputs import read_inputs

Noisy = Callable[[np.ndarray], tuple[Array, PRNGKeyArray]]

_NO_VOTE = -1
_ENTRIES = 1 << 16
"""Small rows go through the model several blocks at a time, up to so many features in all."""
_MOST_BLOCKS = 16


@on_the_host("jrb.output_bounds")
def certify_smoothed(
    model: Model,
    x: ArrayLike,
    y: Any,
    *,
    sigma: float,
    key: PRNGKeyArray | int,
    alpha: float = 0.001,
    radius: float | None = None,
    draws: int = 100_000,
    context: PyTree = None,
    row_ids: ArrayLike | None = None,
) -> SmoothedCertificates:
    """Certify the smoothed classifier: the model's likeliest class under Gaussian noise.

    This is the method of Cohen et al. 2019 (arXiv 1902.02918). The certificate is not for the model
    itself. The noise is not clipped, and the model should have been trained with it.

    Args:
        model: Any classifier, from one of the `from_` functions. Only its predictions are used.
        x: A float batch.
        y: Classes, or one-hot rows.
        sigma: The standard deviation of the noise, in the units of `x`.
        key: Decides every draw, together with each row's id.
        alpha: For each row, the chance that its radius is too large.
        radius: The one radius that matters. Each row then stops as soon as that is decided. By
            default it stops once more draws could add less than a tenth of `sigma`.
        draws: The most for a row, after 100 that choose its class. It is a multiple of 100.
        context: As in `run`. It gets no noise.
        row_ids: As in `run`.

    Examples:
        >>> import jaxrobust as jrb
        >>> model = jrb.from_function(lambda x: x[:, 0] - 0.5, output="binary_logit")
        >>> x, y = np.array([[0.55], [0.9], [0.2]]), np.array([1, 1, 1])
        >>> found = certify_smoothed(model, x, y, sigma=0.25, key=0, radius=0.2)
        >>> (found.radius >= 0.2).tolist()
        [False, True, False]
    """
    rule = _read_rule(sigma, alpha, radius, draws)
    require_model(model)
    x = read_inputs(x)
    context = read_context(context, len(x))
    ids = read_ids(row_ids, len(x))
    root = as_key(key)
    model = require_model(model, x=x, context=first_row(context))
    labels = read_classes(model, x, y, context)
    model = as_given(model, x, context)
    together = min(max(_ENTRIES // (BLOCK * x[0].size), 1), _MOST_BLOCKS)
    radii = np.zeros(len(x))
    drawn = np.full(len(x), BLOCK)
    for row, label in enumerate(labels):
        own = model.given(take_rows(context, slice(row, row + 1)))
        noisy = functools.partial(_noisy, x[row], np.float32(sigma), root, ids[row])
        if row == 0:
            _require_separate_rows(own, *noisy(np.arange(1)))
        radii[row], more = _certify_row(own, noisy, label, rule, together)
        drawn[row] += more
    return SmoothedCertificates(sigma * radii, drawn, float(sigma), float(alpha), radius)


def _read_rule(sigma: float, alpha: float, radius: float | None, draws: int) -> StoppingRule:
    if not setting(sigma, "sigma") > 0:
        raise InputError(f"sigma must be above zero: got {sigma}.")
    if not 0 < setting(alpha, "alpha") < 1:
        raise InputError(f"alpha must be between 0 and 1: got {alpha}.")
    if count(draws, "draws", BLOCK) % BLOCK:
        raise InputError(f"draws must be a multiple of {BLOCK}: got {draws}.")
    if radius is not None and not setting(radius, "radius") > 0:
        raise InputError(f"radius must be above zero: got {radius}.")
    rule = StoppingRule(float(alpha), int(draws), radius and radius / sigma)
    if rule.radius is not None and rule.radius > rule.largest_radius:
        raise InputError(
            f"With sigma={sigma:g} and {draws:,} draws, no radius above "
            f"{sigma * rule.largest_radius:.3g} can be certified: got {radius:g}. Raise sigma."
        )
    return rule


def _certify_row(
    model: Model, noisy: Noisy, label: int, rule: StoppingRule, together: int
) -> tuple[float, int]:
    """Its radius in sigmas, and the draws after the first block."""

    def votes(blocks: range) -> np.ndarray:
        logits = scores(model, *noisy(np.asarray(blocks)))
        return np.where(np.isnan(logits).any(1), _NO_VOTE, logits.argmax(1))

    def for_label(blocks: range) -> int:
        """Blocks go through the model so many `together`, or else singly. Each size compiles."""
        whole = len(blocks) - len(blocks) % together
        calls = [blocks[at : at + together] for at in range(0, whole, together)]
        calls += [range(block, block + 1) for block in blocks[whole:]]
        return sum(int(np.sum(votes(call) == label)) for call in calls)

    classes, counts = np.unique(votes(range(1)), return_counts=True)
    return rule.certified(for_label) if classes[counts.argmax()] == label else (0.0, 0)


@jax.jit
def _noisy(
    x: Array, sigma: Array, key: PRNGKeyArray, row_id: Array, blocks: Array
) -> tuple[Array, PRNGKeyArray]:
    """Some blocks of noisy copies of a row, and a key for each copy, for a stochastic model."""
    row_key = jax.random.fold_in(key, row_id)

    def draw(block: Array) -> tuple[Array, PRNGKeyArray]:
        for_noise, for_model = jax.random.split(jax.random.fold_in(row_key, block))
        noise = jax.random.normal(for_noise, (BLOCK, *x.shape), widen(x).dtype)
        return (x + sigma * noise).astype(x.dtype), jax.random.split(for_model, BLOCK)

    points, keys = jax.vmap(draw)(blocks)
    return points.reshape(-1, *x.shape), keys.ravel()


def _require_separate_rows(model: Model, points: Array, keys: PRNGKeyArray) -> None:
    """Votes that depend on each other would prove nothing."""
    together = scores(model, points, keys)
    others_changed = scores(model, jnp.broadcast_to(points[0], points.shape), keys)
    if differs(others_changed, together)[0]:
        raise InputError(
            "A row's outputs changed when the other rows of its batch did. Switch the model to "
            "inference. If it is meant to be random, wrap it with stochastic=True."
        )
