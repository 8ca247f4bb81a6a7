import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxrobust as jrb
from jaxrobust.host.progress import progress_bar
from tests.models import (
    KEY,
    affine,
    boundary_distance,
    cnn,
    linear,
    linear_params,
    noisy_affine,
    splitting_eps,
)

pytestmark = pytest.mark.integration

ROWS = 72


@pytest.mark.parametrize(("classes", "scale"), [(2, 1), (3, 1), (3, 1000), (3, 1e-25), (10, 1)])
def test_a_linear_model_gets_its_exact_robust_accuracy(classes, scale):
    model, x, y = linear(classes, rows=ROWS, scale=scale)
    distance = boundary_distance(model, x, y, "Linf")
    eps = splitting_eps(distance)
    y[:7] = (y[:7] + 1) % classes
    report = jrb.evaluate(model, jrb.Linf(eps), x, y, key=KEY)
    survivors = int(np.sum(distance[7:] > eps))
    counts = report.counts
    assert (counts.n_evaluated, counts.n_clean_correct, counts.n_flipped) == (
        72,
        65,
        65 - survivors,
    )
    assert report.robust_accuracy == survivors / ROWS
    assert report.interval == pytest.approx(tuple(stats.binomtest(survivors, ROWS).proportion_ci()))
    assert sum(attempt.new_flips for attempt in report.attacks) == counts.n_flipped
    np.testing.assert_array_equal(report.examples.x_adv[:7], x[:7])


def test_the_printed_report_has_the_figure_and_its_details_have_every_attack():
    model, x, y = cnn()
    report = jrb.evaluate(model, jrb.Linf(0.02), x, y, key=KEY, surrogate=cnn(seed=5)[0])
    assert report.checks["transfer"].verdict == report.checks["fast_gradient"].verdict == "pass"
    text = " ".join(str(report).split())
    assert report.verdict == "REPORTABLE. Skipped: fidelity, binarization."
    assert "a transfer attack does no better" in text
    assert report.seconds > 0
    for part in ("Linf, eps 0.02, bounds [0, 1]", "White box", "95% interval", "32 evaluated"):
        assert part in text
    assert (
        f"found {report.strongest_attack.new_flips} of the {report.counts.n_flipped} flips" in text
    )
    assert any(attempt.new_flips == 0 for attempt in report.attacks)
    assert all(attempt.name in report.details() for attempt in report.attacks)
    assert any(attempt.outside_threat for attempt in report.attacks)


def test_a_hidden_gradient_withholds_the_number_and_every_percentage():
    _, x, y = linear(rows=ROWS)
    model = jrb.from_function(lambda w, x: affine(w, jnp.round(x * 32) / 32), linear_params())
    report = jrb.evaluate(model, jrb.Linf(0.1), x, y, key=KEY, adapt=False)
    assert not report.reportable
    assert report.checks["gradient"].cause == "zero"
    with pytest.raises(jrb.NotReportableError, match=r"(?s)all zero.*jrb\.bpda"):
        _ = report.robust_accuracy
    assert "%" not in str(report)
    assert "ZERO_GRADIENT" in str(report)


def test_a_declared_bpda_stage_is_reportable():
    plain, x, y = linear(rows=ROWS)
    stage = jrb.bpda(lambda x: jnp.round(x * 32) / 32)
    model = jrb.from_function(lambda w, x: affine(w, stage(x)), linear_params())
    report = jrb.evaluate(model, jrb.Linf(0.1), x, y, key=KEY)
    assert "by design" in report.checks["gradient"].finding
    assert "BPDA" in report.methods()
    assert "BPDA surrogate's outputs" in " ".join(str(report).split())
    assert report.robust_accuracy <= np.mean(boundary_distance(plain, x, y, "Linf") > 0.1 - 1 / 64)


def test_without_checks_there_is_no_number():
    model, x, y = linear(rows=ROWS)
    report = jrb.evaluate(model, jrb.Linf(0.05), x, y, key=KEY, checks=False)
    assert not report.reportable
    assert report.counts.n_flipped
    assert {check.verdict for check in report.checks.values()} == {"skipped"}


def test_a_check_that_beats_the_search_is_run_on_every_row_and_counts():
    model, x, y = linear(rows=ROWS)
    distance = boundary_distance(model, x, y, "Linf")
    idle = jrb.PGD(0, start="clean")
    threat = jrb.Linf(splitting_eps(distance))
    report = jrb.evaluate(model, threat, x, y, key=KEY, attacks=[idle])
    assert report.attacks[0].flips == 0
    np.testing.assert_array_equal(report.examples.success, distance < threat.eps)


def test_one_row_and_no_correct_row():
    model, x, y = linear(rows=1)
    assert jrb.evaluate(model, jrb.Linf(1e-4), x, y, key=KEY).robust_accuracy == 1
    wrong = jrb.evaluate(model, jrb.Linf(np.inf), x, 1 - y, key=KEY)
    assert (wrong.counts.n_clean_correct, wrong.counts.n_flipped) == (0, 0)
    assert wrong.checks["more_steps"].verdict == "inconclusive"
    np.testing.assert_array_equal(wrong.examples.x_adv, x)


def test_a_targeted_report_has_a_success_rate_and_no_robust_accuracy():
    model, x, y = linear(3, rows=ROWS)
    report = jrb.evaluate(model, jrb.Linf(0.08), x, y, key=KEY, goal=jrb.Targeted((y + 1) % 3))
    reached = model(report.examples.x_adv).argmax(1) == (y + 1) % 3
    assert 0 < report.target_success_rate == pytest.approx(reached.mean())
    with pytest.raises(jrb.NotReportableError, match="target_success_rate"):
        _ = report.robust_accuracy


def test_regression_under_a_mask_is_reportable():
    _, x, _ = linear(rows=ROWS)
    w = np.arange(12, dtype=np.float32)
    y = x @ w + np.linspace(-0.9, 0.9, ROWS, dtype=np.float32)
    goal = jrb.Goal(lambda out, y: (out - y) ** 2, lambda out, y: abs(out - y) > 1)
    threat = jrb.Linf(0.1, mask=w < 4)
    report = jrb.evaluate(jrb.from_function(lambda x: x @ w), threat, x, y, key=KEY, goal=goal)
    assert report.robust_accuracy == np.mean(np.abs(y - x @ w) < 0.4)
    assert report.checks["boundary"].verdict == "pass"


def test_a_stochastic_model_gets_its_expected_accuracy():
    plain, x, y = linear(rows=ROWS)
    model = jrb.from_function(noisy_affine, linear_params(), stochastic=True)
    report = jrb.evaluate(model, jrb.Linf(0.02), x, y, key=KEY, preset="quick", eot_samples=2)
    slope = np.abs(np.diff(linear_params()[0])).sum()
    lead = (boundary_distance(plain, x, y, "Linf") - 0.02) * slope
    assert report.robust_accuracy == pytest.approx(stats.norm.cdf(lead / 0.5**0.5).mean(), abs=0.03)
    assert "Expected accuracy" in str(report)


def test_nan_outputs_fail_the_model_check():
    _, x, y = linear(rows=ROWS)
    model = jrb.from_function(lambda w, x: affine(w, jnp.log(x - 0.301)), linear_params())
    report = jrb.evaluate(model, jrb.Linf(0.01), x, y, key=KEY, preset="quick")
    assert report.checks["model"].verdict == "fail"


def test_the_cost_is_the_rows_that_really_went_through_the_model():
    seen = {"forwards": 0, "backwards": 0}
    params = linear_params()

    def predict(x):
        seen["forwards"] += len(x) * x.any()
        return affine(params, x)

    def vjp(x, cotangent):
        seen["backwards"] += len(x)
        return cotangent @ params[0].T

    _, x, y = linear(rows=ROWS)
    report = jrb.evaluate(
        jrb.from_numpy(predict, vjp=vjp), jrb.Linf(0.2), x, y, key=KEY, preset="quick"
    )
    assert (report.cost.forwards, report.cost.backwards) == (seen["forwards"], seen["backwards"])


def test_the_result_does_not_depend_on_tiles_or_devices():
    model, x, y = linear(10, rows=ROWS)
    first, second = (
        jrb.evaluate(model, jrb.Linf(0.03), x, y, key=KEY, checks=False, **options).examples
        for options in ({}, {"tile": 3, "devices": 1})
    )
    np.testing.assert_array_equal(first.success, second.success)
    np.testing.assert_allclose(first.x_adv[first.success], second.x_adv[first.success], atol=1e-6)


def test_it_refuses_what_it_cannot_do_before_any_search():
    model, x, y = linear(rows=ROWS)
    for options, message in [
        ({"preset": "fast"}, "preset"),
        ({"attacks": []}, "empty"),
        ({"surrogate": linear(3)[0]}, "same task"),
    ]:
        with pytest.raises(jrb.InputError, match=message):
            jrb.evaluate(model, jrb.Linf(0.1), x, y, key=KEY, **options)
    with pytest.raises(jrb.InputError, match=r"use jrb\.measure"):
        jax.jit(lambda: jrb.evaluate(model, jrb.Linf(0.1), x, y, key=KEY))()


def test_progress_shows_on_a_terminal_and_nowhere_else(capsys, monkeypatch):
    for terminal in (False, True):
        monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
        monkeypatch.setenv("TERM", "xterm")
        with progress_bar() as update:
            update("[red]stage", 1, 2)
        printed = capsys.readouterr()
        assert printed.out == ""
        assert ("[red]stage" in printed.err) if terminal else printed.err == ""
