"""Time limits, Ctrl-C, going on, progress and estimates. The clock here counts passes."""

import os
import signal
import time
from dataclasses import replace

import chex
import jax
import numpy as np
import pytest

import jaxrobust as jrb
from jaxrobust.cli import main
from jaxrobust.core import search
from jaxrobust.core.problem import read_problem
from jaxrobust.host.folder import open_folder
from jaxrobust.host.progress import Standing, open_display
from jaxrobust.host.steps import SavedSteps
from jaxrobust.runtime.monitor import Monitor, current_monitor
from tests.models import KEY, affine, boundary_distance, linear, linear_params, peer, splitting_eps

pytestmark = pytest.mark.integration

MODEL, X, Y = linear(classes=3, rows=160)
DISTANCES = boundary_distance(MODEL, X, Y, "Linf")
EPS = splitting_eps(DISTANCES)
FLIPS = DISTANCES < EPS


def evaluate(threat=None, **options):
    options = {"key": KEY, "preset": "quick", "progress": False} | options
    return jrb.evaluate(MODEL, threat or jrb.Linf(EPS), X, Y, **options)


@pytest.fixture(scope="module")
def whole():
    return evaluate()


@pytest.fixture
def searched(monkeypatch):
    """Each pass of a search takes a second, and launches are short. Gives the passes so far."""
    monitors, start = [], Monitor.__init__

    def noted(self, *arguments):
        start(self, *arguments)
        monitors.append(self)

    monkeypatch.setattr(Monitor, "__init__", noted)
    monkeypatch.setattr(Monitor, "elapsed", property(lambda self: self.passes))
    monkeypatch.setattr(Monitor, "allowance", lambda self, kind: 50)
    return lambda: sum(each.passes for each in monitors)


def assert_same(report, expected):
    chex.assert_trees_all_equal(report.examples, expected.examples)
    assert replace(report, seconds=None).details() == replace(expected, seconds=None).details()


def test_short_launches_change_neither_the_result_nor_its_cost(whole, searched):
    assert whole.reportable
    assert whole.seconds > 0
    np.testing.assert_array_equal(whole.examples.success, FLIPS)
    assert_same(evaluate(), whole)


def test_a_time_limit_gives_verified_flips_and_no_figure(searched):
    report = evaluate(time_limit=700)
    assert 700 <= searched() < 900
    assert report.unfinished == 'The time limit ran out during "untargeted".'
    with pytest.raises(jrb.NotReportableError, match="time limit"):
        _ = report.robust_accuracy
    found = report.examples.success
    assert 0 < found.sum() < FLIPS.sum()
    assert (np.asarray(MODEL(report.examples.x_adv)).argmax(1) != Y)[found].all()
    assert np.abs(report.examples.x_adv - X).max() <= EPS + 1e-6
    assert (report.examples.status[~found] == jrb.Status.CUT_SHORT).all()
    assert [(a.name, a.new_flips) for a in report.attacks] == [("untargeted", found.sum())]


def test_under_a_limit_the_attacks_come_before_the_gradient_check(whole):
    assert_same(evaluate(time_limit=1e6), whole)
    exact = evaluate(jrb.Linf(1.0), time_limit=1e6)
    assert exact.robust_accuracy == 0
    assert exact.checks["gradient"].verdict == jrb.Verdict.SKIPPED


@pytest.mark.slow
@pytest.mark.parametrize("adapt", [True, False])
def test_a_gradient_that_is_checked_late_still_fails_or_is_repaired(adapt):
    @jax.custom_jvp
    def blocked(x):
        return x

    blocked.defjvp(lambda primals, tangents: (primals[0], 0 * tangents[0]))
    model = jrb.from_function(lambda x: affine(linear_params(3), blocked(x)))
    options = {"key": KEY, "preset": "quick", "adapt": adapt}
    late, early = (
        jrb.evaluate(model, jrb.Linf(EPS), X, Y, time_limit=limit, **options)
        for limit in (1e6, None)
    )
    assert late.checks["gradient"].verdict == early.checks["gradient"].verdict
    assert late.reportable == early.reportable
    assert adapt or not late.reportable
    assert not late.reportable or late.counts == early.counts


@pytest.mark.parametrize(
    "stage", ["checking the gradient", "check: from the boundary", "verifying the examples"]
)
def test_time_can_run_out_within_a_check_and_the_run_goes_on(whole, stage, tmp_path, monkeypatch):
    turns = []

    def elapsed(monitor):
        turns.append(monitor.stage == stage)
        return 1e9 if sum(turns) > 3 else 0

    with monkeypatch.context() as patch:
        patch.setattr(Monitor, "elapsed", property(elapsed))
        stopped = evaluate(time_limit=1e6, folder=tmp_path)
    assert stopped.unfinished == f'The time limit ran out during "{stage}".'
    assert stopped.counts == whole.counts
    assert_same(evaluate(time_limit=1e6, folder=tmp_path), whole)


def test_a_limit_that_passes_as_an_attack_ends_keeps_its_flips(whole, monkeypatch):
    ended, run_pool = [], search.run_pool

    def late(*arguments):
        found = run_pool(*arguments)
        ended.append(not current_monitor().is_dry)
        return found

    monkeypatch.setattr(search, "run_pool", late)
    monkeypatch.setattr(Monitor, "elapsed", property(lambda monitor: 1e9 * any(ended)))
    report = evaluate(time_limit=1e6)
    assert report.unfinished
    assert report.counts.n_flipped == whole.attacks[0].new_flips > 0


def test_a_stronger_preset_never_takes_a_weaker_ones_checkpoint(tmp_path):
    def position(preset):
        with open_folder(tmp_path / preset, {"preset": preset}) as folder:
            folder.path = tmp_path
            monitor = Monitor()
            steps = SavedSteps(folder, monitor)
            steps.begin("checks", read_problem(MODEL, jrb.Linf(EPS), X, Y, key=KEY).placement)
            with monitor.position.loop(np.int32(0)) as (start, turned):
                turned(start + 1)
            steps.save_position()
            return start

    assert [position(name) for name in ("standard", "standard", "thorough")] == [0, 1, 0]


def test_with_no_time_the_clean_rows_are_still_scored():
    report = evaluate(time_limit=0)
    assert (report.counts.n_clean_correct, report.counts.n_flipped) == (len(X), 0)
    assert not report.reportable


@pytest.mark.parametrize("limit", [-1, np.nan, "60", True, [1, 2]])
def test_a_time_limit_that_is_no_number_of_seconds_is_refused(limit):
    with pytest.raises(jrb.InputError, match="time_limit"):
        evaluate(time_limit=limit)


def test_short_calls_add_up_to_the_whole_run_with_no_pass_made_twice(whole, searched, tmp_path):
    evaluate()
    once, flips = searched(), []
    while (report := evaluate(time_limit=once / 5, folder=tmp_path)).unfinished:
        assert jrb.load(tmp_path).counts == report.counts
        flips.append(report.counts.n_flipped)
    assert len(flips) >= 3
    assert flips == sorted(flips)
    assert searched() == 2 * once
    assert_same(report, whole)
    assert_same(evaluate(time_limit=0, folder=tmp_path), whole)
    assert searched() == 2 * once


def test_ctrl_c_within_a_search_loses_no_pass(whole, searched, tmp_path, monkeypatch, capsys):
    evaluate()
    once, step = searched(), Monitor.allows_a_turn

    def interrupted(*arguments):
        if searched() > 1.3 * once:
            raise KeyboardInterrupt
        return step(*arguments)

    monkeypatch.setattr(Monitor, "allows_a_turn", interrupted)
    with pytest.raises(KeyboardInterrupt):
        evaluate(folder=tmp_path)
    partial = jrb.load(tmp_path)
    assert "interrupted" in partial.unfinished
    assert partial.counts.n_flipped > 0
    assert main(["show", str(tmp_path)]) == 1
    assert "interrupted" in capsys.readouterr().out
    monkeypatch.setattr(Monitor, "allows_a_turn", step)
    assert_same(evaluate(folder=tmp_path), whole)
    assert searched() == 2 * once


@pytest.mark.parametrize("limit", [None, 700])
def test_a_stronger_preset_goes_on_from_a_weaker_ones_flips(searched, tmp_path, limit):
    evaluate(preset="standard")
    afresh = searched()
    first = evaluate(folder=tmp_path, time_limit=limit)
    assert evaluate(preset="standard", folder=tmp_path, time_limit=0).unfinished
    assert jrb.load(tmp_path).counts == first.counts
    before = searched()
    report = evaluate(preset="standard", folder=tmp_path)
    assert searched() - before < afresh
    assert report.reportable
    assert "the standard preset, after the quick preset" in report.threat_model.budget
    np.testing.assert_array_equal(report.examples.success, FLIPS)
    assert sum(attack.new_flips for attack in report.attacks) == FLIPS.sum()
    own = next(attack for attack in report.attacks if "quick" not in attack.name)
    assert own.name == "untargeted"
    assert own.rows == len(X) - first.counts.n_flipped
    assert_same(evaluate(preset="standard", folder=tmp_path), report)
    with pytest.raises(jrb.InputError, match="another run"):
        evaluate(folder=tmp_path)


def test_a_log_gets_plain_lines_with_the_time_left_and_the_accuracy(whole, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    monkeypatch.setattr("jaxrobust.host.progress._LINE_SECONDS", 0)
    evaluate(progress=True)
    out, err = capsys.readouterr()
    lines = err.splitlines()
    shares = [int(line.split()[1].removesuffix("%")) for line in lines]
    assert not out
    assert "\x1b" not in err
    assert shares == sorted(shares)
    assert len(set(shares)) > 4
    assert any(" left, accuracy so far " in line for line in lines)
    assert lines[-1].endswith(f"accuracy so far {whole.robust_accuracy:.1%} (finished)")


def test_one_bar_spans_several_threats(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    with open_display(True, parts=2) as display:
        display.end_part("finished")
        with open_display(display) as same:
            same.update(Standing("round 1", 0.5, 60))
    line = capsys.readouterr().err
    assert " 75% " in line
    assert "about 60 s left (threat 2 of 2, round 1)" in line


@pytest.mark.parametrize("options", [{}, {"checks": False}, {"preset": "standard"}])
def test_an_estimate_holds_the_passes(options):
    options = {"key": KEY, "preset": "quick"} | options
    estimate = jrb.estimate(MODEL, jrb.Linf(EPS), X, Y, **options)
    assert estimate.passes[0] <= evaluate(**options).cost.passes <= estimate.passes[1]
    for low, high in (estimate.passes, estimate.seconds):
        assert 0 < low < high <= 5 * low


def test_an_estimate_follows_the_radius():
    hopeless, hard = (
        jrb.estimate(MODEL, jrb.Linf(eps), X, Y, key=KEY, preset="quick", checks=False)
        for eps in (0.3, 1e-4)
    )
    assert hopeless.passes[1] < hard.passes[0]


def test_an_estimate_refuses_what_evaluate_would():
    with pytest.raises(jrb.InputError, match="preset"):
        jrb.estimate(MODEL, jrb.Linf(EPS), X, Y, key=KEY, preset="fast")
    with pytest.raises(TypeError, match="presets"):
        jrb.estimate(MODEL, jrb.Linf(EPS), X, Y, key=KEY, presets="quick")


@pytest.fixture
def ctrl_c():
    """A shell's background jobs ignore the signal."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: os.kill(os.getpid(), signal.SIGINT)
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_ends_a_long_program_on_a_slow_pytorch_model(ctrl_c, tmp_path, monkeypatch):
    torch = peer("torch")
    w, b = map(torch.from_numpy, linear_params(3))
    late = []

    class Slow(torch.nn.Module):
        def forward(self, x):
            if (tmp_path / "report.json").exists():
                late.append(len(x))
                if len(late) == 3:
                    ctrl_c()
                time.sleep(0.1)
            return x @ w + b

    model = jrb.from_torch(Slow().eval(), compile=False)
    options = {"key": KEY, "attacks": jrb.PGD(1000), "checks": False, "folder": tmp_path}
    monkeypatch.setattr(Monitor, "allowance", lambda self, kind: 10**9)
    with pytest.raises(KeyboardInterrupt):
        jrb.evaluate(model, jrb.Linf(1e-4), X[:4], Y[:4], **options)
    calls = len(late)
    time.sleep(0.5)
    assert len(late) == calls < 3 + 20
    report = jrb.load(tmp_path)
    assert report.counts.n_clean_correct == 4
    assert "interrupted" in report.unfinished
    assert not report.reportable
