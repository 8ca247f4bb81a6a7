"""Each way of hiding a gradient is found on its line, and repaired with the outputs unchanged."""

import inspect

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax

import jaxrobust as jrb
from tests.models import KEY, affine, cnn, linear, linear_params

PLAIN, X, Y = linear(classes=3)
PARAMS = linear_params(3)
EDGES = np.linspace(0, 1, 17, dtype=np.float32)
SHUFFLED = np.random.default_rng(0).permutation(EDGES)


def on_host(x):
    return jax.pure_callback(
        lambda x: np.round(16 * x) / 16, jax.ShapeDtypeStruct(x.shape, x.dtype), x
    )


def until_settled(x):
    return lax.while_loop(lambda z: jnp.abs(z - x).max() > 1e-3, lambda z: (z + x) / 2, 0 * x)


def median_of_three(x):
    return jnp.median(jnp.stack([x - 0.01, x, jnp.roll(x, 1, 1)]), axis=0)


def repeated(x):
    return lax.scan(lambda z, _: (jnp.ceil(16 * z) / 16, None), x, length=2)[0]


def by_bits(x):
    bits = (jnp.round(255 * x) / 255).view(jnp.uint32)
    return (bits >> 8 << 8).view(x.dtype)


STAGES = [
    ("rounding", lambda x: jnp.round(16 * x) / 16),
    ("rounding", lambda x: (x // 0.0625) * 0.0625),
    ("rounding", lambda x: x - x % 0.0625),
    ("rounding", repeated),
    ("sign", lambda x: (jnp.sign(x - 0.5) + 1) / 2),
    ("comparison", lambda x: (x > 0.5).astype(x.dtype)),
    ("comparison", lambda x: jnp.where(x < 0.5, 0, 1) * 1.0),
    ("comparison", lambda x: jnp.where(x > 0.5, x, 0)),
    ("comparison", lambda x: jnp.sum(x[..., None] >= EDGES[1:], -1) / 16),
    ("integer_cast", lambda x: ((255 * x).astype(jnp.uint8) & 0xF0) / 255),
    ("integer_cast", lambda x: ((255 * x).astype(jnp.int32) >> 4) / 16),
    ("integer_cast", lambda x: jax.nn.one_hot((16 * x).astype(int), 17) @ EDGES),
    ("lookup", lambda x: jnp.asarray(EDGES)[(16 * x).astype(int)]),
    ("lookup", lambda x: jnp.digitize(x, EDGES) / 16),
    ("selection", lambda x: jnp.take(EDGES, jnp.abs(x[..., None] - EDGES).argmin(-1))),
    ("lookup", lambda x: lax.map(lambda row: jnp.asarray(EDGES)[(16 * row).astype(int)], x)),
    ("comparison", lambda x: (jnp.floor(16 * x)[..., None] == np.arange(17)) * 1.0 @ EDGES),
    ("lookup", lambda x: jnp.asarray(SHUFFLED)[((x[..., None] - SHUFFLED) ** 2).argmin(-1)]),
    ("integer_cast", lambda x: lax.map(lambda row: row // 16, (255 * x).astype(int)) / 16),
    ("stage", by_bits),
    ("selection", median_of_three),
    ("stop_gradient", lambda x: lax.stop_gradient(x)),
    ("saturation", lambda x: jax.nn.sigmoid(1e5 * (x - 0.5))),
    ("while_loop", until_settled),
    ("callback", on_host),
    ("stage", lambda x: x + 1e-3 * jnp.sin(1e5 * x)),
]


def behind(stage):
    return jrb.from_function(lambda w, x: affine(w, stage(x)), PARAMS)


@jax.jit
def outputs_and_gradient(model, x):
    outputs, pull = jax.vjp(model, x)
    return outputs, pull(jnp.broadcast_to(jnp.array([1.0, -1, 0]), outputs.shape))[0]


@pytest.mark.parametrize(("kind", "stage"), STAGES)
def test_it_is_found_on_its_line_and_repaired(kind, stage):
    model, (lines, first) = behind(stage), inspect.getsourcelines(stage)
    places = {f"{__file__}:{first + number}" for number in range(len(lines))}
    assert any(o.kind == kind and o.source in places for o in jrb.find_obstacles(model, X))
    outputs, gradient = outputs_and_gradient(jrb.repair(model, X), X[:5])
    np.testing.assert_allclose(outputs, jax.jit(lambda x: model(x))(X[:5]), atol=1e-5)
    true = PARAMS[0][:, 0] - PARAMS[0][:, 1]
    assert np.mean(np.sign(gradient) == np.sign(true)) > (
        0.75 if stage is median_of_three else 0.95
    )


SOUND = {
    "relu by where": lambda x: jnp.where(x > 0.5, x - 0.5, 0),
    "relu by a gate": lambda x: (x - 0.5) * (x > 0.5),
    "library activations": lambda x: jax.nn.gelu(jax.nn.elu(jax.nn.leaky_relu(jax.nn.silu(x)))),
    "attention": lambda x: jnp.einsum(
        "nij,nj->ni", jax.nn.softmax(x[:, None] * x[..., None]), jnp.tanh(x)
    ),
    "declared": jrb.bpda(lambda x: jnp.round(on_host(x) * 2)),
    "straight-through by hand": lambda x: x + lax.stop_gradient(jnp.round(16 * x) / 16 - x),
    "rounded weights": lambda x: x * jnp.round(jnp.asarray(EDGES[-1])),
    "a guard": lambda x: x / jnp.where((n := jnp.linalg.norm(x, axis=1, keepdims=True)) == 0, 1, n),
    "an update": lambda x: x.at[:, 0].set(0),
    "unused": lambda x: (jnp.round(x), jnp.clip(x, 0.35, 0.65))[1],
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_stage_gives_nothing(name):
    assert jrb.find_obstacles(behind(SOUND[name]), X) == ()


def test_an_ordinary_network_gives_nothing_and_is_not_changed():
    model, x, _ = cnn()
    assert jrb.repair(model, x) is model


def test_a_source_inside_a_framework_is_the_users_line():
    class Quantised(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.Dense(3)(jnp.round(x))

    line = inspect.getsourcelines(Quantised)[1] + 3
    (found,) = jrb.find_obstacles(jrb.from_linen(Quantised(), Quantised().init(KEY, X)), X)
    assert found.source == f"{__file__}:{line}"
    layers = eqx.nn.Sequential([eqx.nn.Lambda(jnp.floor), eqx.nn.Linear(12, 3, key=KEY)])
    assert "equinox" in jrb.find_obstacles(jrb.from_equinox(layers), X)[0].source


def test_winners_that_are_put_back_by_index_get_the_derivative_of_a_threshold():
    def by_index(x):
        values, index = lax.top_k(x, 4)
        return jnp.zeros_like(x).at[jnp.arange(len(x))[:, None], index].set(values)

    def by_threshold(x):
        return jnp.where(x >= lax.top_k(x, 4)[0][:, -1:], x, 0)

    found = [outputs_and_gradient(jrb.repair(behind(f), X), X)[1] for f in (by_index, by_threshold)]
    np.testing.assert_allclose(*found, atol=1e-4)
    assert np.all(found[0] != 0)


def test_a_saturated_softmax_gets_the_derivative_of_its_logits():
    model = jrb.from_function(
        lambda w, x: jax.nn.softmax(1e4 * affine(w, x)), PARAMS, output="probabilities"
    )
    assert [obstacle.kind for obstacle in jrb.find_obstacles(model, X)] == ["saturation"]
    outputs, gradient = outputs_and_gradient(jrb.repair(model, X), X)
    np.testing.assert_allclose(outputs, model(X), 1e-3, 1e-6)
    assert (np.sign(gradient) == np.sign(PARAMS[0][:, 0] - PARAMS[0][:, 1])).all()


def test_random_draws_are_named_and_a_repair_keeps_them():
    def defence(w, x, key):
        return affine(w, jnp.round(16 * x + jax.random.normal(key, x.shape)) / 16)

    model = jrb.from_function(defence, PARAMS, stochastic=True)
    assert [obstacle.kind for obstacle in jrb.find_obstacles(model, X)] == ["rounding", "random"]
    np.testing.assert_allclose(jrb.repair(model, X)(X, KEY), model(X, KEY), atol=1e-6)


def test_the_user_chooses_what_is_repaired_and_how():
    def stage(x):
        coarse = jnp.round(16 * x) / 16
        return coarse + lax.stop_gradient(2 * x)

    model, true = behind(stage), PARAMS[0][:, 0] - PARAMS[0][:, 1]
    rounding, stopped = jrb.find_obstacles(model, X)
    for obstacles, factor in (([rounding], 1), ([stopped], 2), (None, 3)):
        gradient = outputs_and_gradient(jrb.repair(model, X, obstacles=obstacles), X)[1]
        np.testing.assert_allclose(gradient[0], factor * true, rtol=1e-5)
    with pytest.raises(jrb.InputError, match="No first stage"):
        jrb.repair(PLAIN, X, stage=True)


def test_averaging_gives_the_slope_of_the_neighbourhood():
    model = behind(lambda x: jax.nn.relu(x - 0.5))
    x = np.linspace(0.49, 0.499, 200 * 12, dtype=np.float32).reshape(200, 12)
    outputs, gradient = outputs_and_gradient(jrb.repair(model, X, average=0.1), x)
    np.testing.assert_allclose(outputs, model(x), atol=1e-6)
    np.testing.assert_allclose(
        gradient.mean(0), 0.47 * (PARAMS[0][:, 0] - PARAMS[0][:, 1]), rtol=0.15
    )


@pytest.mark.parametrize("stage", [on_host, until_settled])
def test_what_jax_cannot_differentiate_is_refused_with_the_remedy(stage):
    with pytest.raises(jrb.InputError, match=r"jrb\.repair"):
        jrb.run(jrb.PGD(), behind(stage), jrb.Linf(0.1), X, Y, key=KEY)
