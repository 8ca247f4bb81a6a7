"""`output_bounds` and `certify`: what no attack within a threat can do."""

import time
from dataclasses import replace
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, PyTree

from jaxrobust.arrays import batch_shapes, is_traced, per_row
from jaxrobust.certificates.network import read_network, with_fast_convolutions
from jaxrobust.certificates.propagation import Method, output_range
from jaxrobust.certificates.region import Region
from jaxrobust.certificates.rows import certify_rows
from jaxrobust.core.rows import Rows
from jaxrobust.errors import CannotBoundError, InputError, NotReportableError
from jaxrobust.models.context import first_row, read_context
from jaxrobust.models.model import Model, require_model
from jaxrobust.objectives.classification import Misclassify
from jaxrobust.objectives.rule import Rule
from jaxrobust.program.compat import Jitted
from jaxrobust.reports.certificates import Certificates
from jaxrobust.reports.evaluation import EvaluationReport
from jaxrobust.runtime.meshes import on_the_host
from jaxrobust.runtime.monitor import Monitor
from jaxrobust.threats.base import Threat
from jaxrobust.threats.inputs import is_valid_input, read_inputs, require_threat
from jaxrobust.threats.linf import Linf


def output_bounds(
    model: Model, threat: Threat, x: ArrayLike, *, method: Method = "crown", context: PyTree = None
) -> tuple[Array, Array]:
    """The least and the most that each output can be, over the threat around each row.

    It is pure, so it works under `jit`, `vmap` and `grad`. The bounds allow for rounding in
    float32. They are infinite for a row in which a value may be NaN or come near to overflow.

    Args:
        model: A deterministic one, in JAX or translated into it.
        threat: `Linf`, `L2` or `L1`. Levels and one-hot groups are taken as continuous.
        x: A float batch.
        method: `"interval"` (Gowal et al. 2018, arXiv 1810.12715) costs about four passes a row
            under Linf. `"crown"` (Zhang et al. 2018, arXiv 1811.00866) is far tighter, and costs up
            to two backward passes for each unit that is not stable.
        context: As in `run`.

    Returns:
        The lower and the upper bounds, each shaped like the model's outputs.

    Raises:
        InputError: If the model has an operation with no rule. It is named, with its source line.

    Examples:
        >>> import jaxrobust as jrb
        >>> model = jrb.from_function(lambda x: jax.nn.relu(x - 0.5))
        >>> bounds = output_bounds(model, jrb.Linf(0.25), jnp.array([[0.625]]))
        >>> [round(abs(bound.item()), 4) for bound in bounds]
        [0.0, 0.375]
    """
    if method not in get_args(Method):
        raise InputError(f"method must be one of {get_args(Method)}: got {method!r}.")
    model, x, context = _read(model, threat, x, context)
    lower, upper, strays = _bounds(method, model, threat, x, context)
    if not is_traced(strays) and strays.any():
        raise CannotBoundError(
            "The model's outputs for the batch are outside the bounds of each row alone, so it "
            "seems to mix the rows of a batch. Switch it to inference, with stored statistics."
        )
    return lower, upper


@on_the_host("jrb.output_bounds")
def certify(
    model: Model, threat: Threat, x: ArrayLike, y: Any, *, context: PyTree = None
) -> Certificates:
    """Prove, for as many rows as it can, that no input within the threat is misclassified.

    Each row gets intervals, then CROWN, then optimised slopes, until one succeeds. If it has at
    most 10 free features, its box is then split. A row that is not certified may still be robust.

    Args:
        model: A classifier, as in `output_bounds`.
        threat: As in `output_bounds`.
        x: A float batch.
        y: Classes, or one-hot rows.
        context: As in `run`.

    Raises:
        InputError: If the model has an operation with no rule. It is named, with its source line.

    Examples:
        >>> import jaxrobust as jrb
        >>> model = jrb.from_function(lambda x: x[:, 0] - 0.5, output="binary_logit")
        >>> x, y = np.array([[0.55], [0.9], [0.2]]), np.array([1, 1, 1])
        >>> certify(model, jrb.Linf(0.1), x, y).certified.tolist()
        [False, True, False]
    """
    model, x, context = _read(model, threat, x, context)
    return certify_rows(model, threat, np.asarray(x), read_classes(model, x, y, context), context)


def require_certifiable(goal: Rule | None, detector: Any) -> None:
    """Refuse, before any attack, an evaluation whose figure a certificate would not bound."""
    if detector is not None or not (goal is None or isinstance(goal, Misclassify)):
        raise InputError(
            "certify=True bounds a classifier's robust accuracy, so it takes no goal= and no "
            "detector=. For other claims, bound the outputs with jrb.output_bounds."
        )


def with_certificates(
    report: EvaluationReport, model: Model, threat: Threat, rows: Rows, monitor: Monitor
) -> EvaluationReport:
    """Add them to a finished report. Flipped rows are bounded too, as a test of the bounds."""
    start = time.monotonic()
    try:
        found = certify_rows(
            require_model(model, x=rows.x, context=rows.first_context),
            threat,
            rows.x,
            np.asarray(rows.aim.y),
            rows.context,
            earlier=report.certificates,
            deadline=start + monitor.left,
        )
    except InputError as error:
        found = Certificates.none(len(rows.x), str(error))
    broken = report.examples.success | ~report.examples.clean_correct
    if (both := found.certified & broken).any():
        raise NotReportableError(
            f"Rows {rows.ids[both].tolist()} are both certified and misclassified, so there is no "
            "report. On an accelerator the model may round more coarsely than float32: set "
            'jax_default_matmul_precision to "highest", and turn TF32 off in PyTorch. Otherwise '
            "this is a bug in jaxrobust: please report it."
        )
    seconds = None if report.seconds is None else report.seconds + time.monotonic() - start
    return replace(report, certificates=found, seconds=seconds)


def read_classes(model: Model, x: Any, y: Any, context: PyTree) -> np.ndarray:
    """The labels, once they are known to suit the outputs of a traced model."""
    goal = Misclassify()
    aim = goal.aim(y, len(x))
    bound = model.given(first_row(context))
    outputs = jax.eval_shape(bound, batch_shapes(x, 2), jax.random.key(0))
    goal.check_outputs(outputs)
    goal.check_labels(aim, outputs.shape[1])
    return np.asarray(aim.y)


def _read(model: Model, threat: Threat, x: Any, context: PyTree) -> tuple[Model, Any, PyTree]:
    require_model(model)
    x = read_inputs(x, require_threat(threat))
    context = read_context(context, len(x))
    return require_model(model, x=x, context=first_row(context)), x, context


def _bound_rows(
    method: Method, model: Model, threat: Threat, x: Array, context: PyTree
) -> tuple[Array, Array, Array]:
    """Also say which rows' outputs in this batch lie outside their bounds."""
    shared, limits = threat.split()

    def one(row: tuple[Array, PyTree, Any]) -> tuple[Array, Array, Array]:
        point, own_context, own_limits = row
        own = shared.at(own_limits)
        network = read_network(model, point, own_context)
        return *output_range(network, Region.of(own, point), method), is_valid_input(own, point)

    rows = x, context, limits
    if method == "interval" and isinstance(threat, Linf):
        lower, upper, valid = jax.vmap(one)(rows)
    else:  # A row's directions fill the memory by themselves.
        lower, upper, valid = with_fast_convolutions(lambda rows: lax.map(one, rows))(rows)
    with jax.default_matmul_precision("highest"):
        outputs = model(x, context=context)
    strays = ((outputs < lower) | (outputs > upper)).reshape(len(x), -1).any(1)
    known = per_row(valid & ~strays.any(), lower)
    return jnp.where(known, lower, -jnp.inf), jnp.where(known, upper, jnp.inf), strays


_bounds = Jitted(_bound_rows, static=[0], optimised=True)
