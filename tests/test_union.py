"""Several threats at once, against closed forms."""

import csv
from dataclasses import replace

import jax
import numpy as np
import pytest

import jaxrobust as jrb
from jaxrobust.checks import SanityCheck
from tests import padded
from tests.models import KEY
from tests.padded import CONTEXT, CORRECT, FREE, MODEL, ROWS, W, X, Y

FIRST, SECOND = (np.arange(ROWS) % n == 0 for n in (2, 3))
FLIPS = (FIRST | SECOND) & CORRECT
LEFT = CORRECT & ~FIRST
THREATS = [padded.threat("Linf", FIRST), padded.threat("L2", SECOND)]
OPTIONS = {"key": KEY, "context": CONTEXT, "preset": "quick"}


def evaluate(threats=THREATS, **options):
    return jrb.evaluate(MODEL, threats, X, Y, **OPTIONS | options)


def assert_is_the_union(report):
    assert report.reportable, report.verdict
    np.testing.assert_array_equal(report.examples.success, FLIPS)
    np.testing.assert_array_equal(report.worst_threat[FLIPS], ~FIRST[FLIPS])
    assert report.robust_accuracy == (CORRECT & ~FLIPS).mean()
    assert report.reports[0].robust_accuracy == LEFT.mean()
    predicted = padded.pooled(W, report.examples.x_adv, CONTEXT).argmax(1)
    np.testing.assert_array_equal(predicted == Y, CORRECT & ~FLIPS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("union")


@pytest.fixture(scope="module")
def report(folder):
    return evaluate(folder=folder)


@pytest.mark.integration
def test_a_row_survives_only_if_it_survives_each(report):
    assert_is_the_union(report)
    assert report.cost == report.reports[0].cost + report.reports[1].cost


def test_a_threat_that_got_only_the_survivors_has_no_figure(report, folder):
    assert report.in_full == (True, False)
    np.testing.assert_array_equal(report.attacked[1], LEFT)
    np.testing.assert_array_equal(report.reports[1].inputs.row_ids, np.flatnonzero(LEFT))
    for part in report.reports[1], jrb.load(folder / "threat-2-survivors"):
        with pytest.raises(jrb.NotReportableError, match="each_in_full=True"):
            part.robust_accuracy  # noqa: B018


def test_it_is_withheld_if_any_threats_check_fails(report):
    first, second = report.reports
    failed = replace(second.checks["gradient"], verdict="fail")
    second = replace(second, checks={**second.checks, "gradient": failed})
    union = jrb.reports.union.merge([first, second], report.attacked, THREATS)
    with pytest.raises(jrb.NotReportableError, match=r"gradient \(threat 2\)"):
        union.robust_accuracy  # noqa: B018


def test_every_format_gives_each_threat(report):
    for text in str(report), report.to_markdown(), report.to_html():
        words = " ".join(text.split())
        assert f"{LEFT.mean():.2%}" in words
        assert f"{(LEFT & SECOND).sum()} of the {LEFT.sum()} rows" in words
    rows = list(csv.DictReader(report.to_csv().splitlines()))
    assert [int(row["threat"]) - 1 for row in rows] == report.worst_threat.tolist()


def test_it_is_saved_resumed_and_verified(report, folder):
    loaded = jrb.load(folder)
    assert_is_the_union(loaded)
    assert str(loaded) == str(report)
    assert loaded.threats == report.threats
    assert jrb.verify(folder, MODEL)
    assert not jrb.verify(folder, jrb.from_function(padded.pooled, W[::-1]))
    unflipped = replace(loaded.examples, success=loaded.examples.success & FIRST)
    assert not jrb.verify(replace(loaded, examples=unflipped), MODEL)
    np.testing.assert_array_equal(evaluate(folder=folder).examples.x_adv, report.examples.x_adv)
    with pytest.raises(jrb.InputError, match="another run"):
        evaluate(THREATS[0], folder=folder)


@pytest.mark.parametrize(
    ("threats", "options", "message"),
    [
        ([], {}, "empty list"),
        ([THREATS[0], 0.1], {}, r"threat\[1\] must be a threat"),
        ([THREATS[0], jrb.L2(0.1)], {}, r"threat\[1\], L2: .*bounds"),
        ([THREATS[0], jrb.L2(jrb.PerRow(np.ones(3)), None)], {}, r"threat\[1\], L2: .*eps"),
        (THREATS[::-1], {"attacks": jrb.DDN()}, r"threat\[1\], Linf: .*DDN"),
    ],
)
def test_a_later_threats_fault_is_found_before_any_work(threats, options, message, tmp_path):
    options = {"key": KEY, "context": CONTEXT, **options}
    with pytest.raises(jrb.InputError, match=message):
        jrb.evaluate(MODEL, threats, X, Y, folder=tmp_path, **options)
    assert not list(tmp_path.iterdir())


def test_the_other_entry_points_say_where_a_union_works():
    oracle = jrb.Oracle(lambda x: x[:, 0], output="logits")
    for call in (
        lambda: jrb.run(jrb.PGD(), MODEL, THREATS, X, Y, key=KEY),
        lambda: jrb.minimum_perturbation(MODEL, THREATS, X, Y, key=KEY),
        lambda: jrb.sweep(jrb.PGD(), {"steps": [1]}, MODEL, THREATS, X, Y, key=KEY),
        lambda: jrb.tune(MODEL, THREATS, X, Y, key=KEY),
        lambda: jrb.evaluate_queries(oracle, THREATS, X, Y, key=KEY, budget=5),
        lambda: jrb.evaluate_transfer(oracle, MODEL, THREATS, X, Y, key=KEY, budget=5),
    ):
        with pytest.raises(jrb.InputError, match=r"union.*jrb\.evaluate"):
            call()


@pytest.mark.slow
def test_each_in_full_gives_each_its_own_figure(tmp_path):
    evaluate(folder=tmp_path)
    report = evaluate(folder=tmp_path, each_in_full=True)
    assert_is_the_union(report)
    assert report.in_full == (True, True)
    assert report.reports[1].robust_accuracy == (CORRECT & ~SECOND).mean()


@pytest.mark.slow
@pytest.mark.parametrize("left", [0, 1, 2, ROWS])
def test_few_survivors_do_not_withhold_the_figure(left, tmp_path):
    stands = np.arange(ROWS) >= ROWS - left
    report = evaluate([padded.threat("Linf", ~stands), padded.threat("L2", False)], folder=tmp_path)
    assert report.robust_accuracy == (stands & CORRECT).mean()
    assert report.in_full == (True, left == ROWS)
    assert (report.reports[1] is None) == (left == 0)
    assert jrb.verify(tmp_path, MODEL)
    assert "Threat 2" in report.to_html()


@pytest.mark.slow
def test_targets_follow_the_survivors():
    targets = np.argsort(padded.LOGITS)[:, -2]
    options = {"goal": jrb.Targeted(targets)}
    report, full = evaluate(**options), evaluate(each_in_full=True, **options)
    np.testing.assert_array_equal(report.reports[1].inputs.targets, targets[report.attacked[1]])
    assert not report.in_full[1]
    assert report.target_success_rate == full.target_success_rate
    assert jrb.verify(report, MODEL, **options)


@pytest.mark.slow
def test_a_time_limit_is_for_all_threats_and_the_run_goes_on(tmp_path):
    cut = evaluate(folder=tmp_path, time_limit=1e-3)
    assert cut.unfinished
    assert not cut.reportable
    assert cut.reports[1] is None
    assert "not begun" in str(jrb.load(tmp_path))
    assert_is_the_union(evaluate(folder=tmp_path, time_limit=3600))


@pytest.mark.slow
def test_an_interrupted_union_is_saved(tmp_path):
    class Interrupt(SanityCheck):
        def measure(self, problem, state, key):
            if problem.threat.name == "L2" and len(problem.rows.x) < ROWS:
                raise KeyboardInterrupt
            return state, None

        def verdicts(self, evidence):
            return []

    with pytest.raises(KeyboardInterrupt):
        evaluate(folder=tmp_path, checks=[Interrupt()])
    saved = jrb.load(tmp_path)
    assert saved.unfinished
    assert not saved.reportable
    assert saved.reports[0].robust_accuracy == LEFT.mean()


@pytest.mark.slow
def test_a_metric_takes_its_worst_value_over_the_threats():
    model = jrb.from_function(lambda x, context: padded.pooled(W, x, context)[:, 0])
    threats = [jrb.Linf(0.1, None, jrb.PerRow(FREE)), jrb.L2(0.2, None, jrb.PerRow(FREE))]
    slopes = (CONTEXT["gain"][:, None, None] * FREE * W[..., 0]).reshape(ROWS, -1)
    reach = np.stack([0.1 * abs(slopes).sum(1), 0.2 * np.linalg.norm(slopes, axis=1)])
    assert 0 < reach.argmax(0).sum() < ROWS
    y = padded.LOGITS[:, 0] - 0.5
    report = jrb.evaluate(model, threats, X, y, goal=jrb.Regression(), **OPTIONS)
    assert report.in_full == (True, True)
    np.testing.assert_allclose(report.examples.metric, (0.5 + reach.max(0)) ** 2, rtol=1e-3)
    assert report.metric.worst > max(part.metric.worst for part in report.reports)
    assert "squared error" in str(report)
    assert jrb.verify(report, model)


@pytest.mark.slow
def test_a_stochastic_model_gets_each_rows_worst_chance():
    model = jrb.from_function(padded.noisy, W, stochastic=True)
    report = jrb.evaluate(model, THREATS, X, Y, **OPTIONS)
    each = [part.examples.failure_probability for part in report.reports]
    np.testing.assert_array_equal(report.examples.failure_probability, np.max(each, axis=0))
    assert report.robust_accuracy == pytest.approx((CORRECT & ~FLIPS).mean(), abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("each_in_full", [False, True])
def test_measure_under_jit(each_in_full):
    def measure(threats):
        return jrb.measure(MODEL, threats, X, Y, each_in_full=each_in_full, **OPTIONS)

    measured = jax.jit(measure)(THREATS)
    report = measured.report(MODEL)
    assert_is_the_union(report)
    assert report.in_full == (True, each_in_full)
    np.testing.assert_array_equal(measured.examples.x_adv, report.examples.x_adv)
    np.testing.assert_array_equal(measured.worst_threat, report.worst_threat)
    assert jrb.verify(report, MODEL)


def test_a_finished_union_outlasts_a_refused_call_and_a_short_one(report, folder):
    with pytest.raises(jrb.InputError, match="another run"):
        evaluate([THREATS[0], padded.threat("L2", FIRST)], folder=folder)
    assert_is_the_union(jrb.load(folder))
    assert_is_the_union(evaluate(folder=folder, time_limit=0))


@pytest.mark.slow
def test_a_threat_gets_every_row_if_the_survivors_are_all_of_one_class():
    x = np.float32([[0.5, 0.49], *[[0.5, 0.9]] * 7])
    model = jrb.from_function(lambda x: (x - 0.5) @ np.float32([0.2, 1]), output="binary_logit")
    threats = [jrb.Linf(0.05), jrb.Linf(1, mask=[True, False])]
    report = jrb.evaluate(model, threats, x, x[:, 1] > 0.5, key=KEY, preset="quick")
    assert report.in_full == (True, True)
    assert report.robust_accuracy == 7 / 8
