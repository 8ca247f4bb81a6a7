"""A defence within a loop or a branch gets the derivative that it gets in a straight line."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxrobust as jrb
from tests.models import KEY, affine, boundary_distance, linear, linear_params, splitting_eps

pytestmark = pytest.mark.integration

PLAIN, X, Y = linear(classes=3)
PARAMS = linear_params(3)
SLOPE = np.broadcast_to(PARAMS[0][:, 0] - PARAMS[0][:, 1], X.shape)
CODEBOOK = np.random.default_rng(0).permutation(np.linspace(0, 1, 17, dtype=np.float32))


def in_while(fn, x):
    empty = jnp.zeros_like(jax.eval_shape(fn, x))
    return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, fn(x)), (0, empty))[1]


def in_fori_by_rows(fn, x):
    empty = jnp.zeros_like(jax.eval_shape(fn, x))
    return lax.fori_loop(0, len(x), lambda i, done: done.at[i].set(fn(x[i][None])[0]), empty)


def in_cond(fn, x):
    return lax.cond(jnp.array(False), lambda: jnp.zeros_like(fn(x)), lambda: fn(x))


def in_map(fn, x):
    return lax.map(lambda row: fn(row[None])[0], x)


CONTROL_FLOW = {
    "map": in_map,
    "fori_loop": in_fori_by_rows,
    "while_loop": in_while,
    "cond": in_cond,
    "cond in a map": lambda fn, x: in_map(lambda row: in_cond(fn, row), x),
}


def behind(stage):
    return jrb.from_function(lambda w, x: affine(w, stage(x)), PARAMS)


def repaired_gradient(model, x=X, **options):
    mended = jrb.repair(model, X, **options)
    outputs, pull = jax.vjp(jax.jit(lambda x: mended(x)), x)
    np.testing.assert_allclose(outputs, jax.jit(lambda x: model(x))(x), atol=1e-5)
    return pull(jnp.broadcast_to(jnp.array([1.0, -1, 0]), outputs.shape))[0]


def kinds(model):
    return {obstacle.kind for obstacle in jrb.find_obstacles(model, X)} - {"while_loop"}


@pytest.mark.parametrize("name", CONTROL_FLOW)
def test_an_integer_keeps_its_derivative_on_the_way_in_and_out(name):
    model = behind(lambda x: CONTROL_FLOW[name](lambda n: n >> 4, (256 * x).astype(int)) / 16)
    assert kinds(model) == {"integer_cast"}
    np.testing.assert_allclose(repaired_gradient(model), SLOPE, rtol=1e-5)


@pytest.mark.parametrize("name", CONTROL_FLOW)
def test_a_threshold_inside_is_softened_as_it_is_outside(name):
    inside = behind(lambda x: 1.0 * CONTROL_FLOW[name](lambda x: x > 0.5, x))
    expected = repaired_gradient(behind(lambda x: 1.0 * (x > 0.5)))
    np.testing.assert_allclose(repaired_gradient(inside), expected, rtol=1e-4)


@pytest.mark.parametrize("loop", ["scan", "while_loop"])
def test_a_counter_that_starts_as_a_constant_gains_a_derivative_in_the_loop(loop):
    def stage(x):
        def add(_, total):
            return total + (16 * x).astype(int)

        rounds = 3 if loop == "scan" else jnp.array(3) + 0
        return lax.fori_loop(0, rounds, add, jnp.zeros(x.shape, int)) / 16

    np.testing.assert_allclose(repaired_gradient(behind(stage)), 3 * SLOPE, rtol=1e-5)


def test_a_loop_that_was_vmapped_stops_for_each_row_in_its_own_round():
    def doubled(row):
        rounds = 1 + (row[0] > 0.5)
        start = (0, (16 * row).astype(int))
        return lax.while_loop(lambda c: c[0] < rounds, lambda c: (c[0] + 1, 2 * c[1]), start)[1]

    model = behind(lambda x: jax.vmap(doubled)(x) / 16)
    chosen = [o for o in jrb.find_obstacles(model, X) if o.kind != "comparison"]
    expected = np.where(X[:, :1] > 0.5, 4, 2) * SLOPE
    np.testing.assert_allclose(repaired_gradient(model, obstacles=chosen), expected, rtol=1e-5)


@pytest.mark.parametrize("name", ["while_loop", "cond"])
def test_a_codebook_inside_is_known_to_be_indexed_by_a_choice_outside(name):
    def stage(wrap):
        def quantise(x):
            nearest = ((x[..., None] - CODEBOOK) ** 2).argmin(-1)
            return wrap(lambda index: jnp.asarray(CODEBOOK)[index], nearest)

        return repaired_gradient(behind(quantise))

    expected = stage(lambda fn, index: fn(index))
    np.testing.assert_allclose(stage(CONTROL_FLOW[name]), expected, rtol=1e-4, atol=1e-5)


def by_features(fn):
    return behind(lambda x: lax.map(fn, x.ravel()).reshape(x.shape))


def test_the_index_of_a_switch_gets_the_slope_across_its_branches():
    levels = [lambda level=level: jnp.float32(level / 8) for level in range(8)]
    model = by_features(lambda value: lax.switch((8 * value).astype(int), levels))
    np.testing.assert_allclose(repaired_gradient(model), SLOPE, rtol=1e-5)


def test_a_cond_that_jumps_is_softened_as_a_where_is():
    model = by_features(lambda value: lax.cond(value > 0.5, lambda: 2.0, lambda: 1.0))
    expected = repaired_gradient(by_features(lambda v: jnp.where(v > 0.5, 2.0, 1.0)))
    assert kinds(model) == {"comparison"}
    np.testing.assert_allclose(repaired_gradient(model), expected, rtol=1e-4)


def test_a_branch_that_guards_against_nan_or_an_endless_loop_gives_nothing():
    def root(value):
        return lax.cond(value > 0.5, lambda: jnp.sqrt(value - 0.5) ** 2, lambda: value - 0.5)

    def endless(value):
        spin = jrb.bpda(lambda v: lax.while_loop(lambda u: u > 0, lambda u: u, v))
        return lax.cond(value > 0, lambda v: v, spin, value)

    assert kinds(by_features(root)) == kinds(by_features(endless)) == set()


def shattered(x):
    return affine(PARAMS, x + 1e-3 * jnp.sin(1e5 * x))


@pytest.mark.parametrize("name", ["map", "while_loop", "cond", "cond in a map"])
def test_preprocessing_that_shares_a_body_with_the_network_is_bypassed(name):
    model = jrb.from_function(lambda x: CONTROL_FLOW[name](shattered, x))
    # A while_loop is the obstacle that is named, so its stage has to be asked for.
    stage = True if name == "while_loop" else None
    assert stage or kinds(model) == {"stage"}
    np.testing.assert_allclose(repaired_gradient(model, X[:5], stage=stage), SLOPE[:5], rtol=0.01)


def test_a_loop_after_the_logits_is_left_out():
    def sharpened(w, x):
        return lax.fori_loop(0, 3, lambda _, z: jax.nn.softmax(1e4 * z), affine(w, x))

    gradient = repaired_gradient(jrb.from_function(sharpened, PARAMS))
    np.testing.assert_allclose(gradient, SLOPE, rtol=1e-4)


@pytest.mark.parametrize("name", ["map", "cond"])
def test_a_sound_network_inside_gives_nothing(name):
    model = jrb.from_function(lambda x: CONTROL_FLOW[name](lambda x: PLAIN(jnp.tanh(x)), x))
    assert jrb.repair(model, X) is model


@pytest.mark.slow
def test_evaluate_gets_the_true_number_of_a_quantiser_in_a_loop():
    def defence(w, x):
        return in_map(lambda levels: affine(w, (levels >> 2) / 1024), (4096 * x).astype(int))

    distance = boundary_distance(PLAIN, X, Y, "Linf")
    eps, model = splitting_eps(distance), jrb.from_function(defence, PARAMS)
    report = jrb.evaluate(model, jrb.Linf(eps), X, Y, key=KEY, preset="quick")
    assert report.robust_accuracy == np.mean(distance > eps)
    assert [obstacle.kind for obstacle in report.obstacles] == ["integer_cast"]
