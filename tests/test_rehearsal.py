"""Programs are compiled ahead, once each, and that changes no result."""

import threading
from dataclasses import replace

import jax
import numpy as np
import pytest

import jaxrobust as jrb
from jaxrobust.host.session import Session
from jaxrobust.runtime.tiles import bucket
from tests.models import KEY, linear

pytestmark = pytest.mark.integration


@pytest.fixture
def compilers():
    """The thread that compiled each program with the model in it."""
    threads = []

    def note(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration") and "on_each_shard" in fun_name:
            threads.append(threading.current_thread())

    jax.monitoring.register_event_duration_secs_listener(note)
    yield threads
    jax.monitoring.unregister_event_duration_listener(note)


def evaluate(seed=0, eps=0.03, key=KEY, rows=40):
    model, x, y = linear(seed=seed, rows=rows)
    return jrb.evaluate(model, jrb.Linf(eps), x, y, key=key)


def test_compiling_ahead_adds_no_program_and_changes_nothing(compilers, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Session, "rehearse", lambda *_: None)
        plain, programs = evaluate(), len(compilers)
    jax.clear_caches()
    compilers.clear()
    ahead = evaluate()
    assert len(compilers) == programs
    assert set(compilers) - {threading.current_thread()}
    assert not any(t.is_alive() for t in set(compilers) - {threading.current_thread()})
    assert replace(ahead, seconds=None).details() == replace(plain, seconds=None).details()
    np.testing.assert_array_equal(ahead.examples.x_adv, plain.examples.x_adv)

    compilers.clear()
    assert evaluate(seed=1, eps=0.02, key=jax.random.key(5)).counts.n_survivors
    assert not compilers


@pytest.mark.slow
def test_row_counts_in_one_bucket_share_programs_and_padding_changes_nothing(
    compilers, monkeypatch
):
    evaluate(rows=64)
    compilers.clear()
    padded = evaluate(rows=37)
    assert not compilers
    assert padded.counts.n_flipped
    assert padded.counts.n_survivors

    monkeypatch.setattr("jaxrobust.host.blocks.bucket", lambda rows: rows)
    plain = evaluate(rows=37)
    assert compilers
    assert padded.counts == plain.counts
    assert all(check.verdict == plain.checks[name].verdict for name, check in padded.checks.items())
    np.testing.assert_allclose(padded.examples.x_adv, plain.examples.x_adv, atol=1e-6)


def test_many_rows_get_less_than_a_cohort_of_padding():
    rows = [1, 3, 300, 1024, 1025, 2049, 10_000]
    assert [bucket(n) for n in rows] == [1, 4, 512, 1024, 2048, 3072, 10_240]
