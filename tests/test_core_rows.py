"""Each row keeps its own context and threat through the search, and a metric is maximised."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxrobust as jrb
from jaxrobust.core.problem import read_problem
from jaxrobust.core.search import attack_rows, begin, finish
from jaxrobust.models.context import read_context
from jaxrobust.threats import PerRow
from jaxrobust.transforms.precision import at_highest_precision
from jaxrobust.transforms.survey import survey

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X = RNG.uniform(0.3, 0.7, (12, 5)).astype(np.float32)
SLOPES = RNG.normal(size=X.shape).astype(np.float32)
EPS = RNG.uniform(0, 0.15, len(X)).astype(np.float32)
SCORE = ((X - 0.5) * SLOPES).sum(1)
REACH = EPS * abs(SLOPES).sum(1)


def own_slopes(x, context):
    return ((x - 0.5) * context["slopes"]).sum(1)


def searched(model, y, attack, **options):
    threat, context = jrb.Linf(PerRow(EPS)), {"slopes": SLOPES}
    problem = read_problem(model, threat, X, y, key=KEY, context=context, **options)

    def search(problem):
        state = begin(problem)
        state = attack_rows(problem, state, attack, KEY, state.open)[0]
        return finish(problem, state)[1], None

    return problem.apply(search)[0]


def test_rows_flip_under_their_own_context_and_radius():
    model, y = jrb.from_function(own_slopes, output="binary_logit"), (SCORE > 0).astype(int)
    result = searched(model, y, jrb.PGD(10, smoothing=0.1))
    assert 0 < result.success.sum() < len(X)
    np.testing.assert_array_equal(result.success, abs(SCORE) < REACH)
    np.testing.assert_array_equal(result.clean_prediction, y)
    np.testing.assert_array_equal(result.prediction != y, result.success)
    np.testing.assert_allclose(result.clean_margin, -abs(SCORE), atol=1e-6)


def test_a_metric_is_searched_past_the_first_success():
    model, y = jrb.from_function(own_slopes), SCORE - 1
    excess = lambda outputs, y: outputs - y  # noqa: E731
    goal = jrb.Goal(excess, lambda outputs, y: outputs - y > 1.01, metric=excess)
    result = searched(model, y, jrb.PGD(20, start="clean"), goal=goal)
    np.testing.assert_allclose(result.clean_metric, 1, atol=1e-5)
    np.testing.assert_allclose(result.metric, 1 + REACH, atol=1e-5)


def test_wrappers_hand_the_context_on():
    rounded = lambda x, context: own_slopes(jnp.round(8 * x) / 8, context)  # noqa: E731
    model, context = jrb.from_function(rounded, output="binary_logit"), {"slopes": SLOPES}
    assert [o.kind for o in jrb.find_obstacles(model, X, context=context)] == ["rounding"]
    mended = at_highest_precision(jrb.repair(model, X, context=context, average=0.01))
    slopes = jax.grad(lambda x: mended(x, context=context)[:, 1].sum())(jnp.asarray(X))
    assert (np.sign(slopes) == np.sign(SLOPES)).mean() > 0.8
    np.testing.assert_allclose(mended(X, context=context), model(X, context=context), atol=1e-6)
    assert survey(mended.given(context), X).activation_bytes > 0


@pytest.mark.parametrize(
    ("context", "message"),
    [
        ({"mask": np.ones((3, 5))}, r"context\['mask'\] has shape \(3, 5\).*12 rows"),
        (0.5, r"context has shape \(\).*params"),
        ({"id": np.full(12, 2**40)}, r"context\['id'\].*do not fit in int32"),
        ({"key": jax.random.split(KEY, 12)}, r"context\['key'\] holds random keys"),
        ({"name": ["a"] * 12}, r"context\['name'\] must hold numbers"),
    ],
)
def test_a_bad_context_is_named(context, message):
    model, y = jrb.from_function(own_slopes), np.zeros(len(X), int)
    with pytest.raises(jrb.InputError, match=message):
        read_problem(model, jrb.Linf(0.1), X, y, key=KEY, context=context)


def test_a_model_that_is_bound_to_one_batch_is_refused():
    model = jrb.from_function(own_slopes).given({"slopes": SLOPES})
    with pytest.raises(jrb.InputError, match="would not follow the rows"):
        read_problem(model, jrb.Linf(0.1), X, np.zeros(len(X), int), key=KEY)


def test_a_frame_is_a_context_of_columns_that_keep_their_dtypes():
    frame = pd.DataFrame({"id": 2**24 + np.arange(12), "weight": EPS})
    read = read_context(frame, len(X))
    np.testing.assert_equal(read, {"id": 2**24 + np.arange(12), "weight": EPS})


@pytest.mark.parametrize(
    ("function", "context", "call"),
    [(lambda x: x, EPS, r"\(x\) .* \(x, context\)"), (own_slopes, None, r"own_slopes.* \(x\)")],
)
def test_a_function_that_takes_other_arguments_is_told_of_context(function, context, call):
    model, y = jrb.from_function(function), np.zeros(len(X), int)
    with pytest.raises(jrb.InputError, match=f"{call}.*context="):
        jrb.run(jrb.PGD(1), model, jrb.Linf(0.1), X, y, key=KEY, context=context)


def test_a_bad_radius_is_named_by_its_row():
    with pytest.raises(jrb.InputError, match="got nan in row 2"):
        jrb.Linf(PerRow([0.1, 0.1, np.nan]))


@pytest.mark.parametrize("entry", ["search", "queries"])
def test_a_worse_metric_does_not_displace_a_success(entry):
    """The rule holds on the way up, and no longer where the metric is worst."""
    level = lambda outputs, y: outputs  # noqa: E731
    goal = jrb.Goal(level, lambda outputs, y: abs(outputs - 0.55) < 0.03, metric=level)
    data, options = (np.full((4, 1), 0.5, np.float32), np.zeros(4)), {"goal": goal, "key": KEY}
    if entry == "search":
        model = jrb.from_function(lambda x: x[:, 0])
        options |= {"attacks": [jrb.PGD(8, step_size=0.25, start="clean"), jrb.FGSM()]}
        report = jrb.evaluate(model, jrb.Linf(0.1), *data, checks=False, **options)
    else:
        oracle = jrb.Oracle(lambda x: x[:, 0], output="logits")
        options |= {"attack": jrb.CoordinateDifferences(60, step_size=0.25), "budget": 62}
        report = jrb.evaluate_queries(oracle, jrb.Linf(0.1), *data, **options)
    assert report.examples.success.all()
    assert (report.examples.metric > 0.55).all()
