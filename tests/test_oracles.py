"""Options and rare paths of the entry points, each against an answer that is known beforehand."""

import itertools
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrobust as jrb
from jaxrobust.attacks import QueryAttack
from tests.models import (
    FEATURES,
    KEY,
    ROWS,
    affine,
    boundary_distance,
    linear,
    linear_params,
    splitting_eps,
)

pytestmark = pytest.mark.integration

MODEL, X, Y = linear()
PARAMS = linear_params()
SLOPE = np.diff(PARAMS[0]).ravel()
DISTANCE = boundary_distance(MODEL, X, Y, "Linf")
EPS = splitting_eps(DISTANCE)
THREAT, FALLS = jrb.Linf(EPS), DISTANCE < EPS


@pytest.mark.slow
def test_masking_that_only_the_search_reveals_is_adapted_to_and_searched_again():
    # The derivative is exact, but mostly ripple. The ripple is too low to change a verdict.
    def rippled(w, x):
        return affine(w, x) + 0.003 * jnp.sin(1000 * x) @ w[0]

    eps, falls = 0.1, np.arange(ROWS) % 4 > 0
    move = (DISTANCE - eps * np.where(falls, 0.8, 1.2)) * (1 - 2 * Y)
    x = np.float32(X + move[:, None] * np.sign(SLOPE))
    model = jrb.from_function(rippled, PARAMS)
    as_given, adapted = (
        jrb.evaluate(model, jrb.Linf(eps), x, Y, key=KEY, attacks=jrb.PGD(), adapt=adapt)
        for adapt in (False, True)
    )
    assert as_given.checks["gradient"].verdict == "pass"
    assert as_given.checks["black_box"].verdict == "fail"
    assert not as_given.adaptations
    assert "black_box" in {adaptation.check for adaptation in adapted.adaptations}
    assert adapted.checks["black_box"].verdict == "pass"
    np.testing.assert_array_equal(adapted.examples.success, falls)
    assert adapted.robust_accuracy == np.mean(~falls)


def test_the_thorough_preset_finds_a_class_that_ranks_last_on_the_clean_input():
    # Fourteen classes lie just below the label, and never pass it. The last is far but steep.
    w = np.column_stack([0 * SLOPE, 0.01 * linear_params(14)[0], 100 * SLOPE]).astype(np.float32)
    b = np.float32([0, *[-1] * 14, -30 - 20 * np.abs(SLOPE).sum()]) - 0.5 * w.sum(0)
    model, y = jrb.from_function(affine, (w, b)), np.zeros(ROWS, int)
    assert (np.argmin(affine((w, b), X), 1) == 15).all()
    distance = boundary_distance(model, X, y, "Linf")
    eps = splitting_eps(distance)
    report = jrb.evaluate(model, jrb.Linf(eps), X, y, key=KEY, preset="thorough", checks=False)
    np.testing.assert_array_equal(report.examples.success, distance < eps)


def test_l0_flips_the_rows_that_trying_every_pair_of_features_flips():
    model, x, y = linear(classes=3, rows=200)
    w = model.weights[0]
    towards_its_class = np.sign(w.T[y] - w.mean(1))
    x = np.float32(x + np.linspace(0, 0.7, len(x))[:, None] * towards_its_class).clip(0, 1)
    y = affine(model.weights, x).argmax(1)
    label = np.eye(3, dtype=bool)[y]
    best = np.full(len(x), -np.inf)
    for pair in itertools.combinations(range(FEATURES), 2):
        for values in itertools.product((0, 1), repeat=2):
            changed = x.copy()
            changed[:, pair] = values
            logits = affine(model.weights, changed)
            best = np.maximum(best, np.where(label, -np.inf, logits).max(1) - logits[label])
    falling, standing = np.flatnonzero(best > 0), np.flatnonzero(best < 0)
    rows = np.concatenate([falling[-ROWS // 2 :], standing[: ROWS // 2]])
    assert len(rows) == ROWS

    report = jrb.evaluate(model, jrb.L0(2), x[rows], y[rows], key=KEY, checks=False)
    np.testing.assert_array_equal(report.examples.success, best[rows] > 0)
    assert (report.examples.x_adv != x[rows]).sum(1).max() == 2


def blind(w, x):
    return affine(w, jax.lax.stop_gradient(x))


def test_a_search_model_gives_the_gradients_and_the_model_the_verdicts():
    # By its own logits, the search model would call every row of class 1 flipped.
    biased = jrb.from_function(affine, (PARAMS[0], PARAMS[1] + np.float32([3, 0])))
    assert (np.argmax(biased(X), 1) == 0).all()
    model = jrb.from_function(blind, PARAMS)
    report = jrb.evaluate(model, THREAT, X, Y, key=KEY, search_model=biased)
    np.testing.assert_array_equal(report.examples.success, FALLS)
    assert report.robust_accuracy == np.mean(~FALLS)
    assert not report.adaptations


def test_a_search_model_that_points_the_wrong_way_is_followed_and_withholds_the_number():
    backwards = jrb.from_function(affine, (-PARAMS[0], -PARAMS[1]))
    options = {"key": KEY, "search_model": backwards, "attacks": jrb.PGD(start="clean")}
    assert jrb.evaluate(MODEL, THREAT, X, Y, checks=False, **options).counts.n_flipped == 0
    assert not jrb.evaluate(MODEL, THREAT, X, Y, **options).reportable


def test_a_target_that_no_input_reaches_is_no_sign_of_masking():
    w, b = np.pad(PARAMS[0], ((0, 0), (0, 1))), np.append(PARAMS[1], np.float32(-50))
    goal = jrb.Targeted(np.where(np.arange(ROWS) % 2, 2, 1 - Y))
    options = {"key": KEY, "goal": goal, "attacks": jrb.PGD()}
    assert jrb.evaluate(jrb.from_function(affine, (w, b)), THREAT, X, Y, **options).reportable


MIRAGE = ~FALLS & (np.arange(ROWS) % 2 == 0)
STATUSES = np.select([FALLS, MIRAGE], [jrb.Status.SUCCESS, jrb.Status.UNVERIFIED])


def nearest_row(points):
    return abs(points[:, None] - X).max(2).argmin(1)


@pytest.mark.parametrize("entry", ["run", "evaluate"])
def test_a_success_that_only_the_differentiated_model_shows_is_unverified(entry):
    @jax.custom_jvp
    def two_faced(logits, sign):
        return logits

    @two_faced.defjvp
    def _(primals, tangents):
        return primals[0] * primals[1], tangents[0]

    def apply(w, x):
        return two_faced(affine(w, x), jnp.where(MIRAGE, -1.0, 1.0)[nearest_row(x), None])

    model = jrb.from_function(apply, PARAMS)
    if entry == "run":
        found = jrb.run(jrb.PGD(), model, THREAT, X, Y, key=KEY)
    else:
        options = {"attacks": jrb.PGD(), "checks": False, "adapt": False}
        report = jrb.evaluate(model, THREAT, X, Y, key=KEY, **options)
        assert report.counts.n_flipped == FALLS.sum()
        found = report.examples
    assert MIRAGE.any()
    np.testing.assert_array_equal(found.status, STATUSES)
    np.testing.assert_array_equal(found.success, FALLS)


class Progress(NamedTuple):
    x: jax.Array
    best: jax.Array
    loss: jax.Array


class OneFeatureAtATime(QueryAttack):
    """Try each feature at +eps and then at -eps, and keep what helps."""

    queries: np.ndarray
    loss: ClassVar = None
    consumes = "scores"

    def __init__(self, queries=2 * FEATURES):
        self.queries = np.int32(queries)

    def propose(self, number, best, threat, origin):
        moved = origin + jnp.where(number % 2, -threat.eps, threat.eps)
        return threat.project(jnp.where(jnp.arange(FEATURES) == number // 2, moved, best), origin)

    def init(self, threat, origin, key):
        return Progress(self.propose(0, origin, threat, origin), origin, jnp.float32(-jnp.inf))

    def tell(self, state, answer, threat, origin):
        best = jnp.where(answer.loss > state.loss, state.x, state.best)
        x = self.propose(answer.index + 1, best, threat, origin)
        return Progress(x, best, jnp.maximum(answer.loss, state.loss))


def first_success():
    """For the rows that fall, the query at which that attack crosses the boundary, and where."""
    uphill = np.sign(SLOPE) * (1 - 2 * Y[:, None])
    gains = EPS * np.cumsum(np.abs(SLOPE))
    last = np.argmax(gains > DISTANCE[:, None] * np.abs(SLOPE).sum(), axis=1)
    queries = 2 * last + 1 + (uphill[np.arange(ROWS), last] < 0)
    points = X + EPS * uphill * (np.arange(FEATURES) <= last[:, None])
    return queries[FALLS], points[FALLS]


def test_a_users_query_attack_takes_its_known_path_in_run():
    queries, points = first_success()
    result = jrb.run(OneFeatureAtATime(), MODEL, THREAT, X, Y, key=KEY)
    np.testing.assert_array_equal(result.success, FALLS)
    np.testing.assert_array_equal(result.points[FALLS], queries)
    np.testing.assert_array_equal(result.points[~FALLS], 2 * FEATURES)
    np.testing.assert_allclose(result.x_adv[FALLS], points, atol=1e-6)


def query(endpoint):
    options = {"budget": 30, "attack": OneFeatureAtATime(), "policy": jrb.QueryPolicy(canaries=0)}
    oracle = jrb.Oracle(endpoint, output="logits")
    return jrb.evaluate_queries(oracle, THREAT, X, Y, key=KEY, **options)


def test_a_users_query_attack_is_billed_alike_compiled_and_from_python():
    seen = np.zeros(ROWS, int)

    def counting(x):
        np.add.at(seen, nearest_row(x), 1)
        return affine(PARAMS, x)

    queries, points = first_success()
    compiled, python = query(MODEL), query(counting)
    assert compiled.ledger.calls is None, "It was meant to take the compiled loop."
    np.testing.assert_array_equal(python.ledger.total, seen)
    # The clean check and the confirmation are a query each.
    np.testing.assert_array_equal(seen[FALLS], queries + 2)
    np.testing.assert_array_equal(compiled.ledger.total[FALLS], seen[FALLS])
    for report in (compiled, python):
        np.testing.assert_array_equal(report.examples.success, FALLS)
        np.testing.assert_allclose(report.examples.x_adv[FALLS], points, atol=1e-6)
        # A survivor may leave unspent the query that was kept back to confirm a success.
        assert np.isin(report.ledger.total[~FALLS], (29, 30)).all()


def test_an_answer_that_the_endpoint_does_not_repeat_is_unverified():
    seen = np.zeros(ROWS, int)

    def glitching(x):
        rows = nearest_row(x)
        np.add.at(seen, rows, 1)
        return affine(PARAMS, x) * np.where(MIRAGE & (seen == 4), -1, 1)[rows, None]

    report = query(glitching)
    np.testing.assert_array_equal(report.examples.status, STATUSES)
    assert report.counts.n_flipped == FALLS.sum()
