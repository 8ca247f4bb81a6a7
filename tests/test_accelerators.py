"""What GPUs and TPUs do differently: rounding, keys, wide tiles, memory and transfers."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrobust as jrb
from jaxrobust.core import search
from jaxrobust.runtime.monitor import current_monitor
from jaxrobust.runtime.placement import Placement
from jaxrobust.runtime.tiles import choose_tiling
from jaxrobust.transforms.precision import at_highest_precision, emulate_matmuls
from tests.models import KEY, affine, cnn, linear, linear_params, noisy_affine

pytestmark = pytest.mark.integration

PRECISIONS = pytest.mark.parametrize("precision", ["tensorfloat32", "bfloat16"])


def replays(model, examples, y):
    return (np.asarray(model(examples.x_adv)).argmax(1) != y)[examples.success]


@PRECISIONS
def test_minimum_distance_flips_replay_at_either_precision(precision):
    exact, x, y = linear(classes=4, shape=(64,), rows=96)
    model = emulate_matmuls(exact, precision)
    found = jrb.run(jrb.FMN(100), model, jrb.L2(5.0), x, y, key=KEY)
    np.testing.assert_array_equal(found.success, found.clean_correct)
    assert replays(model, found, y).all()
    assert replays(at_highest_precision(exact), found, y).all()
    best = jrb.run(jrb.FMN(100), at_highest_precision(exact), jrb.L2(5.0), x, y, key=KEY)
    assert (
        np.median(found.distance / best.distance)
        < {"tensorfloat32": 1.05, "bfloat16": 1.3}[precision]
    )


@PRECISIONS
def test_a_network_that_rounds_gets_its_number(precision):
    exact, x, y = cnn()
    report = jrb.evaluate(
        emulate_matmuls(exact, precision), jrb.Linf(0.01), x, y, key=KEY, preset="quick"
    )
    assert 0 < report.robust_accuracy < 1
    assert replays(at_highest_precision(exact), report.examples, y).all()


def test_the_rows_that_fill_a_device_do_not_widen_the_margin():
    exact, x, y = linear(classes=4, shape=(64,), rows=3)
    model, threat = emulate_matmuls(exact, "tensorfloat32"), jrb.L2(5.0)
    one, all_ = (jrb.run(jrb.FMN(100), model, threat, x, y, key=KEY, devices=d) for d in (1, None))
    np.testing.assert_allclose(all_.distance, one.distance, atol=0.005)


def test_a_search_in_bfloat16_leaves_verdicts_to_the_model(monkeypatch):
    model, x, y = cnn()
    options, narrowed, narrow = (
        {"key": KEY, "preset": "quick", "checks": False},
        [],
        search.in_bfloat16,
    )
    monkeypatch.setattr(search, "in_bfloat16", lambda m: (narrowed.append(m), narrow(m))[1])
    plain = jrb.evaluate(model, jrb.Linf(0.01), x, y, **options)
    assert not narrowed
    fast = jrb.evaluate(model, jrb.Linf(0.01), x, y, bfloat16_search=True, **options)
    assert narrowed
    assert abs(fast.counts.n_flipped - plain.counts.n_flipped) <= 1
    assert not (fast.examples.status == jrb.Status.UNVERIFIED).any()
    losses = jrb.log_odds(model(fast.examples.x_adv), y)
    np.testing.assert_allclose(
        fast.examples.loss, losses, atol=1e-3 if jax.default_backend() != "cpu" else 1e-5
    )


def test_rbg_keys_give_each_row_its_own_draws_in_any_batch():
    _, x, y = linear()
    model = jrb.from_function(noisy_affine, linear_params(), stochastic=True)

    def failures(rows, key):
        options = {"key": key, "row_ids": rows}
        return jrb.run(
            jrb.PGD(3), model, jrb.Linf(0.01), x[rows], y[rows], **options
        ).failure_probability

    key, rows = jax.random.key(0, impl="rbg"), np.arange(len(x))
    whole = failures(rows, key)
    np.testing.assert_array_equal(failures(rows[::-1], jax.random.key_data(key)), whole[::-1])
    assert (failures(rows, jax.random.key(1, impl="rbg")) != whole).any()


def test_a_long_scan_narrows_the_tile():
    def recurrent(length):
        def apply(w, x):
            return jax.lax.scan(lambda h, _: (jnp.tanh(h @ w), None), x, length=length)[0]

        model = jrb.from_function(apply, np.eye(512, dtype=np.float32))
        return choose_tiling(model, np.zeros((1, 512), np.float32), 1 << 30).accelerator

    assert recurrent(6400) == recurrent(400) // 4  # Checkpoints grow with the root of its length.


@pytest.mark.slow
def test_the_accelerators_tiles_waste_few_passes(monkeypatch):
    model, x, y = cnn(rows=360)

    def passes():
        measure = jax.jit(
            lambda x: jrb.measure(model, jrb.Linf(0.005), x, y, key=KEY, checks=False)
        )
        return measure(x).report().cost.passes

    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, cpu, default: cpu(*args))
    narrow = passes()
    jax.clear_caches()
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, cpu, default: default(*args))
    wide = passes()
    assert wide != narrow
    assert wide - narrow < 50 * len(x)


def test_no_entry_point_needs_a_cpu_platform(monkeypatch):
    def without_cpu(listed, *args, **options):
        if "cpu" in (*args, *options.values()):
            raise RuntimeError("Unknown backend cpu")
        return listed(*args, **options)

    for name in ("devices", "local_devices"):
        monkeypatch.setattr(jax, name, partial(without_cpu, getattr(jax, name)))
    model, x, y = linear()
    assert jrb.check_gradient(model, x, y, key=KEY)
    oracle = jrb.Oracle(lambda x: affine(model.weights, x), output="logits")
    report = jrb.evaluate_queries(oracle, jrb.Linf(0.3), x, y, key=KEY, budget=20)
    assert report.counts.n_flipped


def test_a_step_on_a_gpu_waits_for_the_host_only_to_ask_whether_to_go_on():
    model, x, y = cnn()
    attack = jax.jit(lambda x: jrb.run(jrb.PGD(), model, jrb.Linf(0.01), x, y, key=KEY).x_adv)
    module = attack.trace(x).lower(lowering_platforms=("cuda",)).compiler_ir()
    functions = {str(op.attributes["sym_name"])[1:-1]: op for op in module.body}

    def inside(op):
        called = str(op.attributes["callee"])[1:] if op.operation.name == "func.call" else None
        for region in functions.get(called, op).regions:
            for child in (child for block in region for child in block):
                yield child
                yield from inside(child)

    loops = [op for op in inside(functions["main"]) if op.operation.name == "stablehlo.while"]
    bodies = [[child.operation.name for child in inside(loop)] for loop in loops]
    # Forwards and backwards, the network has four convolutions.
    step = min((body for body in bodies if body.count("stablehlo.convolution") == 4), key=len)
    branches = [
        op for op in inside(loops[bodies.index(step)]) if op.operation.name == "stablehlo.case"
    ]
    assert "stablehlo.while" not in step
    assert all(len(op.regions) == 1 for op in branches)


def test_weights_are_sent_once_and_the_data_makes_one_round_trip(monkeypatch):
    _, x, _ = linear(shape=(3072,), rows=72)
    params = linear_params(10, 3072)
    moved, put, fetch = [], Placement._put, Placement.fetch

    def count(tree, kind):
        if not current_monitor().is_dry:  # That sends only zeros.
            moved.extend(leaf.nbytes for leaf in jax.tree.leaves(tree) if isinstance(leaf, kind))
        return tree

    monkeypatch.setattr(Placement, "_put", lambda p, t, spec: put(p, count(t, np.ndarray), spec))
    monkeypatch.setattr(Placement, "fetch", lambda p, t: fetch(p, count(t, jax.Array)))
    model, y = jrb.from_function(affine, params), affine(params, x).argmax(1)
    assert jrb.evaluate(model, jrb.Linf(0.001), x, y, key=KEY).reportable
    assert moved.count(params[0].nbytes) == 1
    assert 2 * x.nbytes < sum(moved) < 3 * x.nbytes
