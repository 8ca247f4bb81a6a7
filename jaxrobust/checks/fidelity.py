"""The fidelity check: is the wrapped model the one that is deployed?"""

from collections.abc import Callable
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike
from scipy import special

from jaxrobust.arrays import as_array, count, setting, take_rows
from jaxrobust.checks.check import Check, Verdict, skipped
from jaxrobust.errors import InputError
from jaxrobust.models.context import first_row, read_context
from jaxrobust.models.model import Model, require_model
from jaxrobust.runtime.meshes import on_the_host
from jaxrobust.statistics import upper_bound
from jaxrobust.threats.inputs import read_inputs

Answers = Literal["logits", "probabilities", "labels"]

_LEAST_TOLERANCE = 1e-3
_NOISE_MULTIPLE = 6  # From a typical row's noise to the worst row's gap, rounded weights included.
_MOST_TOLERANCE = 0.2  # Noise that would call for more is not rounding.
_MOST_FOR_DEPLOYED = 0.015  # A quantised export is noisy too, and has to fail.
_JITTER = 2.0**-9
_UNSEEN_DISAGREEMENT = 0.05
_SMALLEST_PROBABILITY = 1e-6
_CAUSES = (
    "Give both the same checkpoint, quantisation, resize and normalisation. If the deployed system "
    "only runs in half precision, and you accept the gap, pass it to check_fidelity as tolerance=."
)


@on_the_host("jnp.allclose on the two systems' outputs")
def check_fidelity(
    model: Model,
    deployed: Callable[..., Any],
    x: ArrayLike,
    *,
    output: Answers | None = None,
    tolerance: float | None = None,
    batch: int = 64,
    context: Any = None,
) -> Check:
    """Compare the wrapper's clean predictions with the deployed system's, on the same inputs.

    An old checkpoint, a quantised export, a missing resize and a double normalisation all pass the
    gradient check, and fail this one. It costs one forward pass of each for each row. If they
    differ and no `tolerance` is given, measuring the noise costs up to two more batches of each.

    Args:
        model: The wrapper that is attacked.
        deployed: The real system, as a function of a NumPy batch, and of its context if any.
        x: Clean inputs.
        output: What `deployed` returns. By default it is read from the answers: integers are
            labels, rows that sum to 1 are probabilities, and anything else is logits.
        tolerance: How far a row's logits may differ, up to a shift, as a fraction of the typical
            spread of a row's logits. The default is 0.001, or more if rounding noise calls for it.
        batch: The rows in each call.
        context: As in `run`.

    Examples:
        >>> import jaxrobust as jrb
        >>> x = np.random.default_rng(0).random((8, 3))
        >>> check_fidelity(jrb.from_function(lambda x: x), lambda x: x.round(1), x).verdict
        <Verdict.FAIL: 'fail'>
    """
    inputs = np.asarray(read_inputs(x))
    context = jax.device_get(read_context(context, len(inputs)))
    model = require_model(model, "model", inputs, first_row(context))
    limit = _LEAST_TOLERANCE if tolerance is None else float(setting(tolerance, "tolerance"))
    size = int(count(batch, "batch"))
    if output not in (None, *get_args(Answers)):
        raise InputError(f"output must be one of {get_args(Answers)}: got {output!r}.")
    if not callable(deployed):
        raise InputError(
            f"deployed must be a function of a batch: got a {type(deployed).__name__}. "
            "An Oracle goes to jrb.evaluate, as deployed=."
        )
    if model.stochastic:
        why = "The model is random, so its answers cannot be compared with the deployed system's."
        return skipped("fidelity", why, next_step="Compare the two with their randomness off.")
    parts = [take_rows((inputs, context), np.s_[i : i + size]) for i in range(0, len(inputs), size)]
    forward = jax.jit(lambda model, x: model(x))  # Traced afresh, so no weights are stale.

    def predict(x: np.ndarray, context: Any) -> np.ndarray:
        return np.asarray(forward(model.given(context), x), np.float64)

    ours = np.concatenate([predict(*part) for part in parts])
    theirs = np.concatenate([_answers(deployed, *part) for part in parts])
    kind, spread, first = output or _kind(theirs), _spread(ours), slice(size)
    if kind != "labels" and (shape := _scores(theirs, ours, kind).shape) != ours.shape:
        finding = f"The attacked model gives shape {ours.shape}, and the deployed system {shape}."
        return Check("fidelity", Verdict.FAIL, finding, _CAUSES)
    check = _compare(ours, theirs, kind, limit)
    if check.verdict != Verdict.FAIL or tolerance is not None:
        return check

    line = [(near, parts[0][1]) for near in _jittered(parts[0][0])]
    our_line = [ours[first], *(predict(*part) for part in line)]
    limit = max(limit, _excused(our_line, spread))
    check = _compare(ours, theirs, kind, limit)
    # The deployed system may charge for queries, so it is asked again only if that could help.
    if not limit < check.evidence.get("largest_error", np.inf) <= _MOST_FOR_DEPLOYED:
        return check
    their_line = [theirs[first], *(_answers(deployed, *part) for part in line)]
    gaps = [_gaps(*pair, kind) for pair in zip(our_line, their_line, strict=True)]
    limit = max(limit, min(_excused(gaps, spread), _MOST_FOR_DEPLOYED))
    return _compare(ours, theirs, kind, limit)


def _jittered(x: np.ndarray) -> list[np.ndarray]:
    """Two equal steps from `x` towards its mean: enough to round differently, too short to bend."""
    wide = x.astype(np.float64)
    reach = max(_JITTER, float(jnp.finfo(x.dtype).eps)) * np.random.default_rng(0).random(x.shape)
    inward = wide.mean(0 if x.ndim == 2 else None) - wide
    near = (wide + np.clip(inward / 2, -reach * abs(wide), reach * abs(wide))).astype(x.dtype)
    return [near, (2 * near.astype(np.float64) - wide).astype(x.dtype)]


def _excused(line: list[np.ndarray], spread: float) -> float:
    """The tolerance that noise calls for. It is all that bends three close points on a line."""
    bend = _difference(_difference(line[2], line[1]), _difference(line[1], line[0]))
    tolerance = _NOISE_MULTIPLE * float(np.median(_errors(bend, spread)))
    return tolerance if tolerance <= _MOST_TOLERANCE else 0


def _answers(deployed: Callable[..., Any], x: np.ndarray, context: Any) -> np.ndarray:
    arguments = jax.tree.map(np.copy, (x,) if context is None else (x, context))
    answers = np.asarray(as_array(deployed(*arguments), "the deployed system's answer"))
    if answers.shape[:1] != (len(x),):
        raise InputError(f"The deployed system gave shape {answers.shape} for {len(x)} rows.")
    return answers


def _kind(answers: np.ndarray) -> Answers:
    single = answers.size == len(answers)
    if answers.dtype.kind in "iub" and single:
        return "labels"
    if single and (answers >= 0).all() and ((answers <= 1).all() or (answers % 1 == 0).all()):
        raise InputError(
            "The deployed system gives one float a row, which could be a label, a probability or "
            "a logit. Say which with output=, or in evaluate with jrb.Oracle."
        )
    sums_to_one = np.allclose(answers.reshape(len(answers), -1).sum(1), 1, atol=1e-2)
    return "probabilities" if sums_to_one and (answers >= 0).all() else "logits"


def _scores(answers: np.ndarray, ours: np.ndarray, kind: Answers) -> np.ndarray:
    """The answers in float64, with one score a row made into two if the wrapper has two classes."""
    scores = answers.astype(np.float64)
    if scores.size != len(scores) or ours.shape[1:] != (2,):
        return scores
    scores = scores.reshape(-1, 1)
    return np.hstack([1 - scores if kind == "probabilities" else 0 * scores, scores])


def _difference(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.where(a == b, 0, a - b).reshape(len(a), -1)


def _gaps(ours: np.ndarray, answers: np.ndarray, kind: Answers) -> np.ndarray:
    """The wrapper's logits less the deployed system's."""
    ours, theirs = (a.reshape(len(ours), -1) for a in (ours, _scores(answers, ours, kind)))
    if kind != "probabilities":
        return _difference(ours, theirs)
    # A float32 probability near 0 or 1 has lost its digits.
    ours, theirs = (np.log(p + _SMALLEST_PROBABILITY) for p in (special.softmax(ours, 1), theirs))
    floor = np.minimum(ours, theirs) < np.log(1e3 * _SMALLEST_PROBABILITY)
    return np.where(floor, 1e3 * (np.exp(ours) - np.exp(theirs)), ours - theirs)


def _errors(gaps: np.ndarray, spread: float) -> np.ndarray:
    """Each row's gap, up to a shift, as a fraction of the logits' spread."""
    errors = np.ptp(gaps, axis=1) if gaps.shape[1] > 1 else np.abs(gaps[:, 0])
    return np.nan_to_num(errors / spread, nan=np.inf, posinf=np.inf)


def _compare(ours: np.ndarray, theirs: np.ndarray, kind: Answers, limit: float) -> Check:
    if kind == "labels":
        return _compare_labels(ours, theirs.reshape(len(ours), -1)[:, 0], limit)
    labels = [a.reshape(len(a), -1).argmax(1) for a in (ours, _scores(theirs, ours, kind))]
    changed = int(np.sum(labels[0] != labels[1]))
    errors = _errors(_gaps(ours, theirs, kind), _spread(ours))
    differing = int(np.sum(errors > limit))
    evidence = {
        "rows": len(ours),
        "differing_rows": differing,
        "changed_labels": changed,
        "largest_error": float(errors.max()),
        "tolerance": limit,
    }
    finding = (
        f"The attacked model and the deployed system give different {kind} on {differing} of "
        f"{len(ours)} inputs, and different labels on {changed}. The largest gap is "
        f"{errors.max():.1e} of the logits' spread, where {limit:.2g} is allowed."
    )
    verdict = Verdict.FAIL if differing else Verdict.PASS
    return Check("fidelity", verdict, finding, _CAUSES * bool(differing), evidence)


def _compare_labels(ours: np.ndarray, labels: np.ndarray, limit: float) -> Check:
    n = len(ours)
    theirs = np.where(np.arange(ours.shape[1]) == labels[:, None], ours, -np.inf).max(1)
    changed = int(np.sum(~(ours.max(1) - theirs <= limit * _spread(ours))))
    evidence = {"rows": n, "changed_labels": changed, "tolerance": limit}
    finding = (
        f"The attacked model and the deployed system give different labels on {changed} of {n} "
        "inputs, near ties aside."
    )
    if changed:
        return Check("fidelity", Verdict.FAIL, finding, _CAUSES, evidence)
    if upper_bound(0, n) > _UNSEEN_DISAGREEMENT:
        more = "Labels alone need at least 59 inputs. Give more, or the system's scores."
        return Check("fidelity", Verdict.INCONCLUSIVE, finding, more, evidence, required=False)
    finding += " Labels cannot show a small change, such as quantisation."
    return Check("fidelity", Verdict.PASS, finding, evidence=evidence)


def _spread(outputs: np.ndarray) -> float:
    finite = np.where(np.isfinite(outputs), outputs, 0).reshape(len(outputs), -1)
    spread = np.ptp(finite, axis=1) if finite.shape[1] > 1 else np.abs(finite[:, 0])
    return float(np.median(spread)) or 1.0
