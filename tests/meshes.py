"""Run by `test_meshes.py` in a process of its own, with eight CPU devices."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxrobust as jrb
from jaxrobust.core import search
from tests.models import KEY, affine, boundary_distance, linear, splitting_eps

PLAIN, X, Y = linear(classes=3, shape=(16,), rows=64)
DISTANCE = boundary_distance(PLAIN, X, Y, "Linf")
THREAT = jrb.Linf(splitting_eps(DISTANCE))
FLIPS = THREAT.eps > DISTANCE
ATTACK = jrb.APGD(10, targets=2)
BOTH = pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])


def mesh_of(axis_type):
    return jax.make_mesh((2, 4), ("model", "data"), (axis_type,) * 2, devices=jax.devices("cpu"))


def put(mesh, array, *spec):
    return jax.device_put(array, NamedSharding(mesh, PartitionSpec(*spec)))


def two_layers(params, x):
    return affine(params[1], x @ params[0])


def annotated(params, x):
    by_rows = PartitionSpec("data")
    return jnp.dot(x @ params[0], params[1][0], out_sharding=by_rows) + params[1][1]


def constrained(params, x):
    hidden = jax.lax.with_sharding_constraint(x @ params[0], PartitionSpec("data", "model"))
    return affine(params[1], hidden)


def sharded(mesh, apply=two_layers):
    w, b = PLAIN.weights
    first = put(mesh, np.eye(16, dtype=np.float32), None, "model")
    return jrb.from_function(apply, (first, (put(mesh, w, "model"), put(mesh, b))))


@BOTH
def test_evaluate_keeps_weights_sharded_and_spreads_rows_over_the_free_axis(axis_type, monkeypatch):
    mesh, seen, run_pool = mesh_of(axis_type), set(), search.run_pool

    def watched(placement, scorer, terms, rows, jobs):
        first = jax.tree.leaves(scorer.guide.model)[0]
        seen.add((first.addressable_shards[0].data.shape, rows.x.addressable_shards[0].data.shape))
        return run_pool(placement, scorer, terms, rows, jobs)

    monkeypatch.setattr(search, "run_pool", watched)
    with jax.set_mesh(mesh):
        report = jrb.evaluate(sharded(mesh), THREAT, X, Y, key=KEY, preset="quick")
    assert report.robust_accuracy == 1 - FLIPS.mean()
    assert seen == {((16, 8), (16, 16))}


@BOTH
@pytest.mark.parametrize("in_context", [False, True])
def test_run_on_sharded_rows_and_weights(axis_type, in_context):
    mesh = mesh_of(axis_type)
    model, x, y = sharded(mesh), put(mesh, X, "data"), put(mesh, Y, "data")
    with jax.set_mesh(mesh) if in_context else contextlib.nullcontext():
        for run in (jrb.run, jax.jit(jrb.run)):
            result = run(ATTACK, model, THREAT, x, y, key=KEY)
            np.testing.assert_array_equal(result.success, FLIPS)
            assert result.x_adv.addressable_shards[0].data.shape == (16, 16)
            assert jnp.abs(result.x_adv - x).max() <= THREAT.eps + 1e-6


@pytest.mark.parametrize(
    ("axis_type", "apply"), [(AxisType.Auto, constrained), (AxisType.Explicit, annotated)]
)
def test_a_model_that_shards_itself(axis_type, apply):
    mesh = mesh_of(axis_type)
    model, x = sharded(mesh, apply), put(mesh, X, "data")
    with jax.set_mesh(mesh):
        found = jax.jit(jrb.run)(ATTACK, model, THREAT, x, Y, key=KEY)
        report = jrb.evaluate(model, THREAT, x, Y, key=KEY, preset="quick")
    np.testing.assert_array_equal(found.success, FLIPS)
    assert report.robust_accuracy == 1 - FLIPS.mean()


def test_measure_under_jit_on_an_explicit_mesh():
    mesh = mesh_of(AxisType.Explicit)
    with jax.set_mesh(mesh):
        measure = jax.jit(jrb.measure, static_argnames="preset")
        measured = measure(
            sharded(mesh, annotated), THREAT, put(mesh, X, "data"), Y, key=KEY, preset="quick"
        )
        assert measured.report().robust_accuracy == 1 - FLIPS.mean()
    assert measured.examples.x_adv.sharding.spec[0] == "data"


def test_every_other_entry_point_inside_an_explicit_mesh():
    mesh = mesh_of(AxisType.Explicit)
    model, x, options = sharded(mesh), put(mesh, X, "data"), {"key": KEY}
    with jax.set_mesh(mesh):
        swept = jrb.sweep(ATTACK, {"steps": [10]}, model, THREAT, x, Y, **options)
        np.testing.assert_array_equal(swept.examples.success, FLIPS)
        assert jrb.verify(swept, model)
        assert jrb.audit(model, THREAT, x, Y, swept.examples.x_adv).counts == swept.counts
        tuned = jrb.tune(model, THREAT, x, Y, attack=ATTACK, grid={"steps": [10]}, **options)
        assert tuned.counts == swept.counts
        nearest = jrb.minimum_perturbation(
            model, jrb.Linf(0.3), x, Y, attacks=jrb.FMN(100), checks=False, **options
        )
        assert np.median(nearest.examples.distance / DISTANCE) == pytest.approx(1, abs=0.02)
        oracle = jrb.Oracle(model, output="logits")
        for report in (
            jrb.evaluate_queries(oracle, THREAT, x, Y, budget=50, **options),
            jrb.evaluate_transfer(oracle, model, THREAT, x, Y, budget=4, **options),
        ):
            assert 0 < report.examples.success.sum() == (report.examples.success & FLIPS).sum()
        assert jrb.check_gradient(model, x, Y, **options)
        assert jrb.find_obstacles(PLAIN, x) == ()
        assert (
            jrb.run(ATTACK, PLAIN, THREAT, X, Y, devices=1, **options).success.sum() == FLIPS.sum()
        )
