"""A run that is stopped at any moment goes on to the same result."""

import errno
import itertools
import json
import os
import shutil
import stat
import subprocess
import sys
import time
from dataclasses import replace

import chex
import numpy as np
import pytest

import jaxrobust as jrb
from jaxrobust.storage.journal import open_journal
from tests import make_paid
from tests.models import KEY, affine, linear, linear_params

pytestmark = pytest.mark.integration

MODEL, X, Y = linear(classes=3, rows=72)
OPTIONS = {"model": MODEL, "threat": jrb.Linf(0.02), "x": X, "y": Y, "key": KEY}

SLOWLY = """
import os, sys, time, conftest
from tests.test_resume import OPTIONS, jrb
sync = os.fsync
os.fsync = lambda descriptor: (sync(descriptor), time.sleep(0.2))
jrb.evaluate(**OPTIONS, checks=False, folder=sys.argv[1])
"""


def assert_same(report, expected):
    chex.assert_trees_all_equal(report.examples, expected.examples)
    assert replace(report, seconds=None).details() == replace(expected, seconds=None).details()


def failing_sync(monkeypatch, calls, error):
    left = itertools.count(calls, -1)

    def sync(descriptor):
        # A folder's sync may fail, as some systems have none.
        if stat.S_ISREG(os.fstat(descriptor).st_mode) and next(left) == 0:
            raise error

    monkeypatch.setattr(os, "fsync", sync)


def test_after_being_killed_at_random_moments(tmp_path):
    journal, rng = tmp_path / "run.journal", np.random.default_rng(0)

    def size():
        return journal.stat().st_size if journal.exists() else 0

    for _ in range(2):
        before, process = size(), subprocess.Popen([sys.executable, "-c", SLOWLY, tmp_path])
        while size() <= before and process.poll() is None:
            time.sleep(0.01)
        time.sleep(rng.uniform(0, 0.4))
        process.kill()
        assert process.wait() < 0
    resumed = jrb.evaluate(**OPTIONS, checks=False, folder=tmp_path)
    assert_same(resumed, jrb.evaluate(**OPTIONS, checks=False))
    assert_same(jrb.load(tmp_path), resumed)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "disk full")])
def test_after_an_error_and_a_torn_write_and_with_nothing_done_twice(tmp_path, monkeypatch, error):
    for calls in (0, 6, 5):
        failing_sync(monkeypatch, calls, error)
        with pytest.raises(type(error)):
            jrb.evaluate(**OPTIONS, folder=tmp_path)
        if calls:
            os.truncate(tmp_path / "run.journal", (tmp_path / "run.journal").stat().st_size - 9)
    monkeypatch.undo()
    expected = jrb.evaluate(**OPTIONS)
    assert_same(jrb.evaluate(**OPTIONS, folder=tmp_path), expected)
    monkeypatch.setattr("jaxrobust.core.search.run_pool", None)
    assert_same(jrb.evaluate(**OPTIONS, folder=tmp_path), expected)


CHANGES = {
    "weights": {"model": linear(classes=3, seed=1)[0]},
    "program": {"model": jrb.from_function(lambda w, x: 2 * affine(w, x), linear_params(3))},
    "data": {"y": (Y + 1) % 3},
    "threat": {"threat": jrb.Linf(0.03)},
    r"settings \(strict\)": {"strict": True},
    r"settings \(fast_gradient\)": {"fast_gradient": False},
}


def test_another_run_is_refused_with_what_changed(tmp_path):
    options = OPTIONS | {"checks": False, "folder": tmp_path}
    jrb.evaluate(**options)
    for name, change in CHANGES.items():
        with pytest.raises(jrb.InputError, match=rf"What changed: {name}\."):
            jrb.evaluate(**(options | change))


def test_a_white_box_folder_of_journal_version_1_is_refused_and_left_as_it_is(tmp_path):
    jrb.evaluate(**OPTIONS, checks=False, folder=tmp_path, time_limit=0)
    claim = json.loads((tmp_path / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(claim | {"version": 1}))

    def contents():
        return {path: path.read_bytes() for path in tmp_path.iterdir() if path.suffix != ".lock"}

    before = contents()
    with pytest.raises(jrb.InputError, match="begun by an earlier jaxrobust"):
        jrb.evaluate(**OPTIONS, checks=False, folder=tmp_path)
    assert contents() == before
    with open_journal(tmp_path, claim["run"]) as as_a_metered_run_does:
        assert as_a_metered_run_does.peek().label == "order"


def test_weights_behind_a_callback_are_told_by_their_outputs(tmp_path):
    params = list(linear_params(3))
    model = jrb.from_numpy(lambda x: affine(params, x), vjp=lambda x, c: c @ params[0].T)
    options = OPTIONS | {"model": model, "checks": False, "folder": tmp_path, "attacks": jrb.FGSM()}
    jrb.evaluate(**options)
    params[0] = 2 * params[0]
    with pytest.raises(jrb.InputError, match="weights"):
        jrb.evaluate(**options)


def test_a_folder_in_use_and_damage_before_the_end_are_refused(tmp_path):
    with open_journal(tmp_path, {}) as journal:
        for label in "ab":
            journal.append(label, {"x": np.arange(9)})
        with pytest.raises(jrb.InputError, match="Another run"), open_journal(tmp_path, {}):
            pass
    damaged = bytearray((tmp_path / "run.journal").read_bytes())
    damaged[40] ^= 1
    (tmp_path / "run.journal").write_bytes(damaged)
    with pytest.raises(jrb.InputError, match="damaged"), open_journal(tmp_path, {}) as journal:
        journal.peek()


class Crash(BaseException):
    pass


@pytest.mark.parametrize("error", [Crash, KeyboardInterrupt, ConnectionError])
def test_a_metered_run_never_overspends_and_pays_for_no_answer_twice(tmp_path, error):
    sent, crashes = [], {7, 30, 31}

    def endpoint(x):
        sent.append(len(x))
        if len(sent) in crashes:
            raise error
        return affine(linear_params(3), x)

    def attack(**options):
        oracle, policy = (
            jrb.Oracle(endpoint, output="logits"),
            jrb.QueryPolicy(retries=0, canary_every=9),
        )
        return jrb.evaluate_queries(
            oracle, jrb.Linf(0.02), X[:8], Y[:8], key=KEY, budget=40, policy=policy, **options
        )

    for _ in range(3):
        if error is Crash:
            with pytest.raises(Crash):
                attack(folder=tmp_path)
        else:
            assert not attack(folder=tmp_path).reportable
    report = attack(folder=tmp_path)
    assert report.reportable
    assert report.ledger.total.max() == 40
    assert report.ledger.by_purpose["retry"].max() == 3
    assert report.cost.forwards == sum(sent)
    assert attack(folder=tmp_path).cost.forwards == sum(sent) == report.cost.forwards + 8
    np.testing.assert_array_equal(report.examples.success, attack().examples.success)


def test_a_finished_folder_does_not_speak_for_another_endpoint(tmp_path):
    for seed, verdict in [(0, "pass"), (1, "fail")]:
        oracle = jrb.Oracle(
            lambda x, seed=seed: affine(linear_params(3, seed=seed), x), output="logits"
        )
        options = {"key": KEY, "budget": 9, "folder": tmp_path}
        report = jrb.evaluate_transfer(oracle, MODEL, jrb.Linf(0.02), X[:8], Y[:8], **options)
        assert report.checks["canaries"].verdict == verdict


@pytest.mark.parametrize("name", make_paid.RUNS)
def test_answers_that_the_first_release_paid_for_are_not_bought_again(name, tmp_path):
    folder = shutil.copytree(make_paid.FOLDER / name, tmp_path / name)
    expected, all_calls = make_paid.run(name, None)
    report, calls = make_paid.run(name, folder)
    assert report.reportable
    assert jrb.load(folder).reportable
    assert sum(calls) <= sum(all_calls[make_paid.CALLS_BEFORE_THE_OUTAGE :]) + make_paid.CANARIES
    np.testing.assert_array_equal(report.examples.success, expected.examples.success)


def test_a_time_limit_stops_a_metered_run_and_the_next_call_goes_on(tmp_path):
    def attack(**policy):
        oracle = jrb.Oracle(lambda x: affine(linear_params(3), x), output="logits")
        options = {
            "key": KEY,
            "budget": 40,
            "policy": jrb.QueryPolicy(**policy),
            "folder": tmp_path,
        }
        return jrb.evaluate_queries(oracle, jrb.Linf(0.02), X[:8], Y[:8], **options)

    assert attack(time_limit=0).cut_short.all()
    finished = attack()
    assert finished.reportable
    assert finished.ledger.overhead == 3 * 8
