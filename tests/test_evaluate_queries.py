import csv
import itertools
import time

import jax
import matplotlib.figure
import numpy as np
import pytest
from scipy import special

import jaxrobust as jrb
from examples import http_endpoint
from tests.models import KEY, affine, boundary_distance, linear, linear_params, noisy_affine

MODEL, X, Y = linear(classes=4, rows=8)
PARAMS = linear_params(4)
DISTANCE = boundary_distance(MODEL, X, Y, "Linf")
EPS = float(np.sort(DISTANCE)[3:5].mean())


def logits(x):
    return affine(PARAMS, x)


def attack(fn=logits, output="logits", *, budget=200, y=Y, threat=None, oracle=(), **options):
    oracle = jrb.Oracle(fn, output=output, **dict(oracle))
    threat = threat or jrb.Linf(EPS)
    return jrb.evaluate_queries(oracle, threat, X, y, key=KEY, budget=budget, **options)


def after(calls, fn):
    """An endpoint that becomes `fn` after so many calls."""
    counter = itertools.count()
    return lambda x: logits(x) if next(counter) < calls else fn(x)


def raising(error):
    def fail(x):
        raise error

    return fail


def test_canaries_are_counted_and_a_finished_row_is_not_queried_again():
    sizes = []
    report = attack(lambda x: (sizes.append(len(x)), logits(x))[1])
    ledger, success = report.ledger, report.examples.success
    assert ledger.total.sum() + ledger.overhead == sum(sizes) == report.cost.forwards
    assert ledger.overhead == 3 * 8
    assert 0 < success.sum() < 8
    assert (ledger.total[success] == 2 + report.examples.points[success]).all()
    assert sizes[-2] == (~success).sum()
    assert f"{(~success).sum()} 200-query survivors" in str(report)
    assert not hasattr(report, "robust_accuracy")


@pytest.mark.parametrize("budget", [0, 1, 2, 7])
def test_a_compiled_model_keeps_to_tiny_budgets(budget):
    report = attack(MODEL, budget=budget, threat=jrb.Linf(0.3))
    assert min(budget, 2) <= report.ledger.total.max() <= budget
    assert report.counts.n_clean_correct == (8 if budget else 0)
    assert report.reportable == (budget > 0)
    assert (report.counts.n_flipped > 0) == (budget > 1)


@pytest.mark.parametrize("output", ["logits", "labels"])
def test_a_target_that_changes_withholds_the_rate(output):
    swapping = after(50, lambda x: affine(linear_params(4, seed=7), x))
    report = attack(swapping if output == "logits" else lambda x: swapping(x).argmax(1), output)
    assert report.checks["canaries"].verdict == "fail"
    assert "%" not in str(report)
    with pytest.raises(jrb.NotReportableError, match="changed during the run"):
        _ = report.success_rate


@pytest.mark.parametrize("error", [ConnectionError("down"), KeyboardInterrupt()])
def test_what_was_found_before_the_end_is_kept(error):
    report = attack(after(60, raising(error)), policy=jrb.QueryPolicy(backoff=0))
    assert report.counts.n_flipped > 0
    np.testing.assert_array_equal(report.cut_short, ~report.examples.success)
    assert report.checks["completion"].verdict == "inconclusive"
    retries = 4 * isinstance(error, ConnectionError)
    assert (report.ledger.by_purpose["retry"][report.cut_short] == retries).all()


def test_limits_and_back_off_follow_the_clock(monkeypatch):
    clock, calls = [0.0], []
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(time, "sleep", lambda seconds: clock.__setitem__(0, clock[0] + seconds))

    def endpoint(x):
        calls.append(clock[0])
        if len(calls) in (2, 3):
            raise TimeoutError
        return logits(x)

    policy = jrb.QueryPolicy(rate_limit=8, time_limit=10.5, backoff=2, canaries=0)
    report = attack(endpoint, threat=jrb.Linf(1e-4), policy=policy)
    assert calls == [0, 1, 3, 7, 8, 9, 10]
    assert report.cut_short.all()
    assert (report.ledger.total == 7).all()
    assert (report.counts.n_flipped, report.counts.n_clean_correct) == (0, 8)


def test_a_total_holds_with_canaries_and_still_pays_for_the_last_look():
    report = attack(policy=jrb.QueryPolicy(total=101, canary_every=3))
    assert report.cost.forwards == 101
    assert report.checks["canaries"].verdict == "pass"


def test_a_refused_input_is_charged_and_is_no_success():
    def guarded(x):
        known = (x[:, None] == X).all(2).any(1)
        return np.where(known, logits(x).argmax(1), -1)

    report = attack(guarded, "labels", budget=9, attack=jrb.RandomNoise())
    assert report.success_rate == 0
    assert (report.ledger.by_purpose["rejected"] == 8).all()


def test_one_lucky_answer_of_a_random_oracle_is_no_success():
    model = jrb.from_function(noisy_affine, PARAMS, stochastic=True)
    report = attack(model, threat=jrb.Linf(0.3), oracle={"repeats": 9})
    by_purpose = report.ledger.by_purpose
    assert report.checks["canaries"].verdict == "pass"
    assert (by_purpose["confirmation"][report.examples.success] >= 1).all()
    firsts = by_purpose["clean"] + by_purpose["search"] + by_purpose["confirmation"]
    np.testing.assert_array_equal(by_purpose["repeat"], 8 * firsts)

    rng = np.random.default_rng(0)
    fickle = attack(
        lambda x: (logits(x).argmax(1) + (rng.random(len(x)) < 0.3)) % 4,
        "labels",
        budget=2000,
        threat=jrb.Linf(0.0),
        oracle={"random": True},
    )
    assert fickle.counts.n_flipped == 0
    assert fickle.ledger.by_purpose["confirmation"].sum() > 100


def test_rows_whose_budget_went_on_retries_are_no_survivors():
    policy = jrb.QueryPolicy(backoff=0, canaries=0)
    report = attack(after(1, raising(TimeoutError())), budget=4, policy=policy)
    assert report.cut_short.all()
    assert not report.reportable


def test_no_call_is_larger_than_the_rate_limit(monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    sizes, policy = [], jrb.QueryPolicy(rate_limit=3)
    attack(lambda x: (sizes.append(len(x)), logits(x))[1], budget=3, policy=policy)
    assert max(sizes) == 3


@pytest.mark.parametrize("declared", [{}, {"decimals": 3}, {"top_k": 1}])
@pytest.mark.parametrize("jax_model", [False, True])
def test_probabilities_rounded_or_cut_to_the_top(declared, jax_model):
    def endpoint(x):
        p = special.softmax(logits(x), axis=1).round(declared.get("decimals", 9))
        return np.where(p >= np.sort(p)[:, [-declared.get("top_k", 4)]], p, np.nan)

    report = attack(MODEL if jax_model else endpoint, "probabilities", oracle=declared)
    assert report.examples.success.any()
    assert not report.examples.success[DISTANCE > EPS].any()


def test_an_8_bit_endpoint_sees_exactly_the_points_that_are_kept():
    def endpoint(x):
        assert x.dtype == np.uint8
        return logits(x / 255)

    x, oracle = np.round(X * 255) / 255, jrb.Oracle(endpoint, output="logits", encoding="uint8")
    found = jrb.evaluate_queries(
        oracle, jrb.Linf(0.1, levels=256), x, Y, key=KEY, budget=50
    ).examples
    assert found.success.any()
    np.testing.assert_allclose(found.x_adv * 255, np.round(found.x_adv * 255), atol=1e-4)


def test_a_targeted_query_attack():
    report = attack(threat=jrb.Linf(0.3), goal=jrb.Targeted((Y + 1) % 4))
    assert report.success_rate == 1
    np.testing.assert_array_equal(logits(report.examples.x_adv).argmax(1), (Y + 1) % 4)


def test_the_curve_the_plot_and_the_table(tmp_path):
    y = np.where(np.arange(8) == DISTANCE.argmax(), (Y + 1) % 4, Y)
    report = attack(y=y)
    curve, success = report.curve(), report.examples.success
    assert (curve.n_clean_correct, curve.n_clean_errors) == (7, 1)
    assert (curve.queries[0], curve.failures[0], curve.queries[-1]) == (0, 0, 200)
    assert curve.failures.tolist() == [
        np.sum(success & (report.ledger.total <= q)) for q in curve.queries
    ]

    figure = matplotlib.figure.Figure()
    axes = report.plot(figure.subplots(), label=r"$\broken{$")
    figure.savefig(tmp_path / "curve.png")
    np.testing.assert_array_equal(axes.lines[0].get_ydata(), curve.failures)

    report.to_csv(tmp_path / "rows.csv")
    rows = list(csv.DictReader((tmp_path / "rows.csv").read_text().splitlines()))
    assert [int(row["queries"]) for row in rows] == report.ledger.total.tolist()
    assert rows[DISTANCE.argmax()]["status"] == "clean_error"


def test_reports_under_other_budgets_or_knowledge_say_that_they_differ():
    base, labels = attack(budget=5), attack(lambda x: logits(x).argmax(1), "labels", budget=6)
    assert base.differences(attack(budget=5)) == []
    assert [line.split()[0] for line in base.differences(labels)] == ["knowledge", "budget"]
    assert (base.attacks[0].attack, labels.attacks[0].attack) == ("Square", "RayS")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output": "labels", "attack": jrb.Square()}, "needs scores"),
        ({"attack": jrb.PGD()}, "needs gradients"),
        ({"attack": jrb.HopSkipJump()}, "works under L2"),
        ({"attack": jrb.CoordinateDifferences(), "budget": 25}, "needs 25 queries"),
        ({"budget": -1}, "budget"),
        ({"oracle": {"encoding": "uint8"}}, "levels=256"),
        ({"oracle": {"repeats": 3}}, "random=True"),
        ({"output": "scores"}, "output must be"),
        ({"policy": jrb.QueryPolicy(total=10)}, "canaries=0"),
    ],
)
def test_it_is_refused_before_any_query(options, message):
    with pytest.raises(jrb.InputError, match=message):
        attack(lambda x: pytest.fail("A query was sent."), **options)


@pytest.mark.parametrize(
    ("fn", "output", "message"),
    [
        (logits, "labels", "one whole number a row"),
        (logits, "probabilities", "not probabilities"),
        (lambda x: special.softmax(logits(x), axis=1), "logits", "sum to 1"),
        (lambda x: logits(x)[:, 0], "logits", "one logit a row"),
        (lambda x: logits(x)[:1], "logits", "for 8 rows"),
    ],
)
def test_answers_that_contradict_the_interface_are_named(fn, output, message):
    with pytest.raises(jrb.InputError, match=message):
        attack(fn, output)


def test_the_http_example():
    for rate_limit, swap_after in ((800, np.inf), (None, np.inf), (800, 600)):
        report, received = http_endpoint.attack(rate_limit, swap_after)
        assert report.ledger.total.sum() + report.ledger.overhead == received
        assert report.ledger.total.max() <= http_endpoint.BUDGET
        assert report.counts.n_flipped > 0
        assert (report.checks["canaries"].verdict == "fail") == (swap_after == 600)


@pytest.mark.slow
def test_evaluate_withholds_a_number_when_scores_beat_gradients():
    def shattered(params, x):
        return affine(params, x + 2e-3 * jax.numpy.sin(1e4 * x))

    _, x, y = linear(rows=72)
    model = jrb.from_function(shattered, linear_params())
    report = jrb.evaluate(model, jrb.Linf(0.05), x, y, key=KEY, attacks=[jrb.PGD()], adapt=False)
    assert report.checks["black_box"].verdict == "fail"
    assert report.checks["black_box"].evidence["flips"] > 0
