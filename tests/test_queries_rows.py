"""Under a query budget, each row keeps its own context and threat, and a metric is maximised."""

import numpy as np
import pytest

import jaxrobust as jrb
from jaxrobust.host.oracle_fidelity import oracle_fidelity
from tests.models import KEY

RNG = np.random.default_rng(0)
X = RNG.uniform(0.3, 0.7, (12, 4)).astype(np.float32)
CONTEXT = {"slopes": RNG.normal(size=X.shape).astype(np.float32), "row": np.arange(len(X))}
EPS = RNG.uniform(0.02, 0.2, len(X)).astype(np.float32)
FREE = np.arange(4) < RNG.integers(2, 5, (len(X), 1))
THREAT = jrb.Linf(jrb.PerRow(EPS), mask=jrb.PerRow(FREE))
SCORE = ((X - 0.5) * CONTEXT["slopes"]).sum(1)
REACH = EPS * abs(CONTEXT["slopes"] * FREE).sum(1)
Y, TRUTH = (SCORE > 0).astype(int), abs(SCORE) < REACH


def score(x, context):
    return ((x - 0.5) * context["slopes"]).sum(1)


def logits(x, context):
    return score(x, context)[:, None] * np.array([0, 1], np.float32)


class Endpoint:
    """Keeps what it is sent."""

    def __init__(self, answer=logits, fails_after=np.inf):
        self.answer, self.fails_after, self.calls = answer, fails_after, []

    def __call__(self, x, context):
        if len(self.calls) >= self.fails_after:
            raise KeyboardInterrupt
        self.calls.append((x, context["row"]))
        return self.answer(x, context)


def attacked(fn, y=Y, output="logits", random=False, **options):
    options = {"key": KEY, "budget": 150, "context": CONTEXT} | options
    return jrb.evaluate_queries(
        jrb.Oracle(fn, output=output, random=random), THREAT, X, y, **options
    )


@pytest.fixture(scope="module")
def run():
    endpoint = Endpoint()
    return endpoint, attacked(endpoint, policy=jrb.QueryPolicy(batch_size=5))


def test_exactly_the_rows_that_can_flip_do(run):
    report = run[1]
    assert report.reportable
    assert 0 < TRUTH.sum() < len(X)
    np.testing.assert_array_equal(report.examples.success, TRUTH)
    np.testing.assert_array_equal(report.examples.prediction != Y, TRUTH)
    np.testing.assert_allclose(report.examples.clean_margin, -abs(SCORE), atol=1e-6)


def test_each_query_goes_with_its_own_rows_context(run):
    endpoint, report = run
    x, rows = map(np.concatenate, zip(*endpoint.calls, strict=True))
    assert ((x == X[rows]) | FREE[rows]).all()  # The canaries too.
    outside = (abs(x - X[rows]).max(1) > EPS[rows] + 1e-6).sum()
    assert outside <= report.ledger.overhead < len(x) / 10


def test_the_report_saves_each_rows_context_and_threat(run, tmp_path):
    run[1].save(tmp_path / "report")
    loaded = jrb.load(tmp_path / "report")
    np.testing.assert_array_equal(loaded.inputs.context["slopes"], CONTEXT["slopes"])
    np.testing.assert_array_equal(loaded.inputs.limits["eps"], EPS)
    assert jrb.verify(loaded, jrb.from_function(logits)).passed


def test_a_run_resumes_only_with_its_own_context(run, tmp_path):
    options = {"folder": tmp_path, "policy": jrb.QueryPolicy(batch_size=5)}
    assert not attacked(Endpoint(fails_after=30), **options).reportable
    with pytest.raises(jrb.InputError, match="data"):
        attacked(Endpoint(), **options, context=CONTEXT | {"slopes": -CONTEXT["slopes"]})
    report = attacked(rest := Endpoint(), **options)
    np.testing.assert_array_equal(report.examples.success, TRUTH)
    assert len(rest.calls) < len(run[0].calls) - 25


@pytest.mark.slow
@pytest.mark.parametrize("policy", [None, jrb.QueryPolicy(total=10**6)], ids=["compiled", "python"])
def test_a_model_as_the_oracle_gets_the_context(policy):
    report = attacked(jrb.from_function(logits), policy=policy)
    assert (report.ledger.calls is None) == (policy is None)
    np.testing.assert_array_equal(report.examples.success, TRUTH)
    np.testing.assert_array_equal(report.examples.prediction != Y, TRUTH)


@pytest.mark.slow
def test_labels_are_enough_under_each_rows_radius():
    report = attacked(lambda x, context: score(x, context) > 0, output="labels", budget=400)
    np.testing.assert_array_equal(report.examples.success, TRUTH)
    np.testing.assert_array_equal(report.examples.prediction != Y, TRUTH)
    assert report.examples.margin is None


def _excess(outputs, y):
    return outputs - y


WORSEN = jrb.Goal(_excess, lambda outputs, y: outputs - y > 0.1, metric=_excess)


@pytest.mark.parametrize(
    "fn", [score, pytest.param(jrb.from_function(score), marks=pytest.mark.slow)]
)
def test_a_metric_is_searched_to_the_budget_past_any_success(fn):
    report = attacked(fn, SCORE, goal=WORSEN)
    np.testing.assert_allclose(report.examples.clean_metric, 0, atol=1e-6)
    np.testing.assert_allclose(report.examples.metric, REACH, atol=1e-5)
    np.testing.assert_array_equal(report.examples.success, REACH > 0.1)
    np.testing.assert_array_equal(report.ledger.total, 150)
    assert report.metric.worst == pytest.approx(REACH.mean(), abs=1e-5)


def test_a_random_oracles_metric_is_not_its_luckiest_answer():
    rng, goal = np.random.default_rng(0), jrb.Goal(_excess, metric=_excess)
    noise = lambda x, context: rng.normal(size=len(x))  # noqa: E731
    report = attacked(noise, 0 * SCORE, random=True, goal=goal, budget=500)
    # The best of 96 means of five draws is about 1.1, and 12 fresh means average 0 +- 0.13.
    assert abs(report.metric.worst) < 0.4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"goal": jrb.Regression(), "output": "labels"}, "metric.*oracle gives labels"),
        ({"goal": jrb.Regression(), "attack": jrb.RayS()}, "RayS.*cannot worsen"),
        ({"context": {"slopes": X[:5]}}, r"context\['slopes'\].*12 rows"),
    ],
)
def test_what_has_no_meaning_is_refused_before_any_query(options, message):
    with pytest.raises(jrb.InputError, match=message):
        attacked(endpoint := Endpoint(), **options)
    assert not endpoint.calls


def test_bytes_cannot_have_bounds_that_differ_by_row():
    oracle = jrb.Oracle(logits, output="logits", encoding="uint8")
    threat = jrb.Linf(0.1, bounds=(0, jrb.PerRow(np.ones(len(X)))), levels=256)
    with pytest.raises(jrb.InputError, match="cannot be PerRow"):
        jrb.evaluate_queries(oracle, threat, X, Y, key=KEY, budget=10)


def test_a_deployed_oracle_is_compared_on_each_rows_context():
    model = jrb.from_function(logits)
    mixed = lambda x, context: logits(x, {"slopes": context["slopes"][::-1]})  # noqa: E731
    for fn, passes in ((logits, True), (mixed, False)):
        oracle = jrb.Oracle(fn, output="logits")
        assert oracle_fidelity(model, oracle, X, THREAT.split()[0], CONTEXT).passed == passes
