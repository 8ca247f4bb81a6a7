"""The fidelity check: is the wrapped model the one that is deployed?"""

from collections.abc import Callable
from typing import Any, Literal, get_args

import jax
import numpy as np
from jaxtyping import ArrayLike
from scipy import special

from jaxrobust.arrays import as_array, count, setting
from jaxrobust.checks.check import Check, Verdict, skipped
from jaxrobust.errors import InputError
from jaxrobust.models.model import Model, require_model
from jaxrobust.statistics import upper_bound
from jaxrobust.threats.inputs import read_inputs

Answers = Literal["logits", "probabilities", "labels"]

_UNSEEN_DISAGREEMENT = 0.05
_SMALLEST_PROBABILITY = 1e-6
_CAUSES = (
    "Compare the checkpoint, any quantisation, the resize and the normalisation on the two sides. "
    "A number for this wrapper says nothing about the deployed system."
)


def check_fidelity(
    model: Model,
    deployed: Callable[[np.ndarray], Any],
    x: ArrayLike,
    *,
    output: Answers | None = None,
    tolerance: float = 1e-3,
    batch: int = 64,
) -> Check:
    """Compare the wrapper's clean predictions with the deployed system's, on the same inputs.

    An old checkpoint, a quantised export, a missing resize and a double normalisation all pass the
    gradient check, and fail this one. It costs one forward pass of each for each row.

    Args:
        model: The wrapper that is attacked.
        deployed: The real system, as a function of a NumPy batch.
        x: Clean inputs.
        output: What `deployed` returns. By default it is read from the answers: integers are
            labels, rows that sum to 1 are probabilities, and anything else is logits.
        tolerance: How far a row's logits may differ, up to a shift, as a fraction of the typical
            spread of a row's logits. Raise it for a system that runs in half precision.
        batch: The rows in each call.

    Example:
        >>> import jaxrobust as jrb
        >>> x = np.random.default_rng(0).random((8, 3))
        >>> check_fidelity(jrb.from_function(lambda x: x), lambda x: x.round(1), x).verdict
        <Verdict.FAIL: 'fail'>
    """
    model, inputs = require_model(model), np.asarray(read_inputs(x))
    limit, size = float(setting(tolerance, "tolerance")), int(count(batch, "batch"))
    if output not in (None, *get_args(Answers)):
        raise InputError(f"output must be one of {get_args(Answers)}: got {output!r}.")
    if not callable(deployed):
        raise InputError(
            f"deployed must be a function of a batch: got a {type(deployed).__name__}."
        )
    if model.stochastic:
        return skipped("fidelity", "The model is stochastic. Compare both with the noise off.")
    parts = [inputs[start : start + size] for start in range(0, len(inputs), size)]
    forward = jax.jit(lambda model, x: model(x))  # Traced afresh, so no weights are stale.
    ours = np.concatenate([np.asarray(forward(model, part), np.float64) for part in parts])
    theirs = np.concatenate([_answers(deployed, part) for part in parts])

    kind = output or _kind(theirs)
    if kind == "labels":
        return _compare_labels(ours, theirs.reshape(len(ours), -1)[:, 0], limit)
    theirs = theirs.astype(np.float64)
    if theirs.size == len(theirs) and ours.shape[1:] == (2,):
        score = theirs.reshape(-1, 1)
        theirs = np.hstack([1 - score if kind == "probabilities" else 0 * score, score])
    if theirs.shape != ours.shape:
        finding = f"The wrapper gives shape {ours.shape}, and the deployed system {theirs.shape}."
        return Check("fidelity", Verdict.FAIL, finding, _CAUSES)
    return _compare_scores(ours.reshape(len(ours), -1), theirs.reshape(len(ours), -1), kind, limit)


def _answers(deployed: Callable[[np.ndarray], Any], x: np.ndarray) -> np.ndarray:
    answers = np.asarray(as_array(deployed(x.copy()), "the deployed system's answer"))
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


def _compare_scores(ours: np.ndarray, theirs: np.ndarray, kind: Answers, limit: float) -> Check:
    changed = int(np.sum(ours.argmax(1) != theirs.argmax(1)))
    spread = _spread(ours)
    if kind == "probabilities":  # A float32 probability near 0 or 1 has lost its digits.
        ours, theirs = (
            np.log(p + _SMALLEST_PROBABILITY) for p in (special.softmax(ours, 1), theirs)
        )
        floor = np.minimum(ours, theirs) < np.log(1e3 * _SMALLEST_PROBABILITY)
        gaps = np.where(floor, 1e3 * (np.exp(ours) - np.exp(theirs)), ours - theirs)
    else:
        with np.errstate(invalid="ignore"):
            gaps = np.where(ours == theirs, 0, ours - theirs)
    errors = np.ptp(gaps, axis=1) if ours.shape[1] > 1 else np.abs(gaps[:, 0])
    errors = np.nan_to_num(errors / spread, nan=np.inf, posinf=np.inf)
    differing = int(np.sum(errors > limit))
    evidence = {
        "rows": len(ours),
        "differing_rows": differing,
        "changed_labels": changed,
        "largest_error": float(errors.max()),
    }
    finding = (
        f"The {kind} differ on {differing} of {len(ours)} rows, and the label on {changed}. The "
        f"largest gap is {errors.max():.1e} of the logits' spread, where {limit:g} is allowed."
    )
    verdict = Verdict.FAIL if differing else Verdict.PASS
    return Check("fidelity", verdict, finding, _CAUSES * bool(differing), evidence)


def _compare_labels(ours: np.ndarray, labels: np.ndarray, limit: float) -> Check:
    n = len(ours)
    theirs = np.where(np.arange(ours.shape[1]) == labels[:, None], ours, -np.inf).max(1)
    changed = int(np.sum(~(ours.max(1) - theirs <= limit * _spread(ours))))
    evidence = {"rows": n, "changed_labels": changed}
    finding = f"The label differs on {changed} of {n} rows, near ties aside."
    if changed:
        return Check("fidelity", Verdict.FAIL, finding, _CAUSES, evidence)
    if upper_bound(0, n) > _UNSEEN_DISAGREEMENT:
        more = "Labels alone need at least 59 rows. Give more, or the system's scores."
        return Check("fidelity", Verdict.INCONCLUSIVE, finding, more, evidence, required=False)
    finding += " Labels cannot show a small change, such as quantisation."
    return Check("fidelity", Verdict.PASS, finding, evidence=evidence)


def _spread(outputs: np.ndarray) -> float:
    finite = np.where(np.isfinite(outputs), outputs, 0)
    spread = np.ptp(finite, axis=1) if finite.shape[1] > 1 else np.abs(finite[:, 0])
    return float(np.median(spread)) or 1.0
