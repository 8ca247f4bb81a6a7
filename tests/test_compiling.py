"""How often a model is traced, and what is compiled again."""

import threading
from dataclasses import replace

import jax
import numpy as np
import pytest

import jaxrobust as jrb
from jaxrobust.host.session import Session
from jaxrobust.runtime.tiles import bucket
from tests.models import KEY, affine, linear

pytestmark = pytest.mark.integration


@pytest.fixture
def compiled():
    """The name of each program that is compiled, and the thread that compiles it."""
    programs = []

    def note(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            programs.append((fun_name, threading.current_thread()))

    jax.monitoring.register_event_duration_secs_listener(note)
    yield programs
    jax.monitoring.unregister_event_duration_listener(note)


def evaluate(seed=0, eps=0.03, key=KEY, rows=40):
    """Each call wraps a function of its own."""
    model, x, y = linear(seed=seed, rows=rows)
    model = jrb.from_function(lambda params, x: affine(params, x), model.weights)
    return jrb.evaluate(model, jrb.Linf(eps), x, y, key=key)


def test_compiling_ahead_changes_nothing(compiled, monkeypatch):
    jax.clear_caches()
    ahead = evaluate()
    assert {thread for _, thread in compiled} - {threading.current_thread()}
    monkeypatch.setattr(Session, "compile_ahead", lambda *_: None)
    plain = evaluate()
    assert replace(ahead, seconds=None).details() == replace(plain, seconds=None).details()
    np.testing.assert_array_equal(ahead.examples.x_adv, plain.examples.x_adv)


def test_evaluate_traces_a_plain_model_at_most_four_times():
    model, x, y = linear(shape=(19,), rows=200)  # Nothing is cached for this shape.
    traces = []

    def apply(params, x):
        traces.append(isinstance(x, jax.core.Tracer))
        return affine(params, x)

    counted = jrb.from_function(apply, model.weights)
    assert jrb.evaluate(counted, jrb.Linf(0.03), x, y, key=KEY).reportable
    assert 1 <= sum(traces) <= 4


def test_a_second_wrapper_with_other_weights_radius_and_key_compiles_nothing(compiled):
    evaluate()
    compiled.clear()
    assert evaluate(seed=1, eps=0.02, key=jax.random.key(5)).counts.n_survivors
    assert not compiled


def test_row_counts_in_one_bucket_share_programs_and_padding_changes_nothing(compiled, monkeypatch):
    def on_shards():
        return [name for name, _ in compiled if "on_each_shard" in name]

    evaluate(rows=64)
    compiled.clear()
    padded = evaluate(rows=37)
    assert not on_shards()
    assert padded.counts.n_flipped
    assert padded.counts.n_survivors
    monkeypatch.setattr("jaxrobust.host.blocks.bucket", lambda rows: rows)
    plain = evaluate(rows=37)
    assert on_shards()
    assert padded.counts == plain.counts
    assert all(check.verdict == plain.checks[name].verdict for name, check in padded.checks.items())
    np.testing.assert_allclose(padded.examples.x_adv, plain.examples.x_adv, atol=1e-6)


def test_many_rows_get_less_than_a_cohort_of_padding():
    rows = [1, 3, 300, 1024, 1025, 2049, 10_000]
    assert [bucket(n) for n in rows] == [1, 4, 512, 1024, 2048, 3072, 10_240]
