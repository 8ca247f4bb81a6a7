"""One contract for every query attack, compiled and from Python."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxrobust as jrb
from jaxrobust.attacks import Answer
from tests.models import KEY, affine, boundary_distance, linear, linear_params, splitting_eps

ATTACKS = {
    "Square Linf": (jrb.Square(), "Linf"),
    "Square L2": (jrb.Square(), "L2"),
    "NES": (jrb.NES(), "L2"),
    "SPSA": (jrb.SPSA(), "Linf"),
    "CoordinateDifferences": (jrb.CoordinateDifferences(), "L2"),
    "RandomNoise": (jrb.RandomNoise(), "Linf"),
    "RayS": (jrb.RayS(), "Linf"),
    "HopSkipJump": (jrb.HopSkipJump(), "L2"),
}
ORDERS = {"Linf": np.inf, "L2": 2}


def endpoint(attack, params):
    if attack.consumes == "labels":
        return jrb.Oracle(lambda x: affine(params, x).argmax(1), output="labels")
    return jrb.Oracle(lambda x: affine(params, x), output="logits")


@pytest.mark.parametrize("name", ATTACKS)
@pytest.mark.slow
def test_it_nears_the_optimum_of_a_linear_model_compiled_and_from_python(name):
    (attack, norm), (model, x, y) = ATTACKS[name], linear(rows=8)
    distance = boundary_distance(model, x, y, norm)
    eps = splitting_eps(distance)
    threat = getattr(jrb, norm)(eps)
    compiled, python = (
        jrb.evaluate_queries(oracle, threat, x, y, key=KEY, budget=1000, attack=attack)
        for oracle in (jrb.Oracle(model, output="logits"), endpoint(attack, model.weights))
    )
    assert compiled.ledger.calls is None
    for report in (compiled, python):
        found = report.examples
        assert found.success[distance < 0.85 * eps].all()
        assert not found.success[distance > eps].any()
        assert np.linalg.norm(found.x_adv - x, ORDERS[norm], axis=1).max() <= eps * (1 + 1e-5)
        np.testing.assert_array_equal(found.success, model(found.x_adv).argmax(1) != y)
        assert (report.ledger.total[~found.success] >= 999).all()
    # The searches are the same, until a rounding decides some comparison differently.
    assert (
        np.mean(compiled.ledger.total == python.ledger.total, where=python.examples.success) >= 0.5
    )


@pytest.mark.parametrize("shape", [(29,), (2, 50, 1), (1, 1, 1), (3, 6, 5), (6, 5, 3)])
@pytest.mark.parametrize("name", ["Square Linf", "Square L2", "RayS", "HopSkipJump", "SPSA"])
@pytest.mark.slow
def test_inputs_of_any_shape(name, shape):
    (attack, norm), (model, x, y) = ATTACKS[name], linear(shape=shape, rows=4)
    threat = getattr(jrb, norm)(3 * boundary_distance(model, x, y, norm).max())
    oracle = endpoint(attack, model.weights)
    report = jrb.evaluate_queries(oracle, threat, x, y, key=KEY, budget=2000, attack=attack)
    assert report.success_rate == 1


class Counter:
    """An endpoint that fails on demand, and tells rows apart by their frozen first feature."""

    def __init__(self, labels_only, failures):
        self.labels_only, self.failures = labels_only, iter(failures)
        self.seen, self.calls = np.zeros(6, int), 0
        self.params = linear_params(features=3)

    def __call__(self, x):
        self.calls += 1
        np.add.at(self.seen, np.round(x[:, 0] * 5).astype(int), 1)
        if next(self.failures, False):
            raise TimeoutError
        logits = affine(self.params, x)
        return logits.argmax(1) if self.labels_only else logits


COUNTED = np.column_stack([np.arange(6) / 5, np.linspace(0.3, 0.7, 6), np.full(6, 0.5)])
COUNTED_LABELS = affine(linear_params(features=3), COUNTED).argmax(1) ^ (np.arange(6) == 2)


@pytest.mark.parametrize("name", ATTACKS)
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    budget=st.sampled_from([0, 1, 2, 7, 13, 31]),
    failures=st.lists(st.booleans(), max_size=30),
    repeats=st.sampled_from([1, 1, 3]),
    total=st.none() | st.integers(0, 90),
    unit=st.sampled_from(["rows", "batches"]),
    batch_size=st.sampled_from([1, 4, 64]),
    retries=st.integers(0, 3),
)
def test_the_ledger_equals_what_the_endpoint_saw(name, budget, failures, repeats, **policy):
    attack, norm = ATTACKS[name]
    counter = Counter(attack.consumes == "labels", failures)
    output = "labels" if counter.labels_only else "logits"
    oracle = jrb.Oracle(counter, output=output, random=repeats > 1, repeats=repeats)
    threat = getattr(jrb, norm)(0.3, mask=[False, True, True])
    policy = jrb.QueryPolicy(backoff=0, canaries=0, **policy)
    options = {"key": KEY, "budget": budget, "attack": attack, "policy": policy}
    if name == "CoordinateDifferences" and budget // repeats - 1 - 3 * (repeats > 1) < 5:
        with pytest.raises(jrb.InputError, match="needs 5 queries"):
            jrb.evaluate_queries(oracle, threat, COUNTED, COUNTED_LABELS, **options)
        assert counter.calls == 0
        return
    report = jrb.evaluate_queries(oracle, threat, COUNTED, COUNTED_LABELS, **options)
    ledger, found = report.ledger, report.examples
    np.testing.assert_array_equal(ledger.total, counter.seen)
    assert (ledger.overhead, ledger.calls) == (0, counter.calls)
    assert ledger.total.max() <= budget
    spent = counter.seen.sum() if policy.unit == "rows" else counter.calls
    assert policy.total is None or spent <= policy.total
    assert not ledger.by_purpose["search"][~found.clean_correct].any()
    flipped = affine(counter.params, found.x_adv).argmax(1) != COUNTED_LABELS
    assert flipped[found.success].all()
    assert found.distance.max() <= 0.3 * (1 + 1e-5)


@pytest.mark.parametrize("name", ["RayS", "HopSkipJump"])
def test_a_row_with_no_start_gets_a_status_and_the_rest_go_on(name):
    attack, norm = ATTACKS[name]
    x = np.float32([[0, 0.45, 0.5], [1, 0.45, 0.5]])
    model = jrb.from_function(lambda x: x[:, 1] - 0.5 - x[:, 0], output="binary_logit")
    threat = getattr(jrb, norm)(0.1, mask=[False, True, True], levels=21)
    result = jrb.run(attack.with_queries(200), model, threat, x, [0, 0], key=KEY)
    assert result.status.tolist() == [jrb.Status.SUCCESS, jrb.Status.NO_START]
    np.testing.assert_allclose(result.x_adv[0, 1], 0.55, atol=1e-6)


def test_a_point_beyond_the_ball_is_no_success_but_its_distance_is_kept():
    model, x, y = linear(rows=8)
    oracle = jrb.Oracle(model, output="labels")
    found = jrb.evaluate_queries(oracle, jrb.L2(1e-4), x, y, key=KEY, budget=1000).examples
    assert not found.success.any()
    np.testing.assert_allclose(found.closest, boundary_distance(model, x, y, "L2"), rtol=0.1)


def test_square_never_pays_for_a_proposal_that_changes_nothing():
    seen = []

    def flat(x):
        seen.append(x[0])
        return np.array([[2.0, 0]])

    x, policy = np.full((1, 6, 6, 1), 0.5), jrb.QueryPolicy(canaries=0)
    threat = jrb.Linf(0.1, mask=np.arange(6)[:, None] == 4)
    jrb.evaluate_queries(
        jrb.Oracle(flat, output="logits"), threat, x, [0], key=KEY, budget=99, policy=policy
    )
    assert len(seen) == 99
    assert all((point != seen[1]).any() for point in seen[2:])


@pytest.mark.parametrize(("cells", "side"), [(1, 3), (16, 5), (25, 5), (256, 15)])
def test_square_rounds_an_l2_window_up_to_an_odd_side_that_fits(cells, side):
    attack, threat, origin = jrb.Square(area=cells / 256), jrb.L2(0.1), jnp.full((16, 16, 1), 0.5)
    state = attack.init(threat, origin, KEY)._replace(x=origin)
    state = attack.tell(state, Answer(jnp.int32(0), jnp.float32(0), False), threat, origin)
    assert (state.x != origin).sum() == side**2
