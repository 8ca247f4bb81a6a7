"""Smoothing keeps the forward pass, and finds a kink however it was written."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax

import jaxrobust as jrb
from jaxrobust.transforms.smoothing import smoothed
from tests.models import KEY, affine, linear, linear_params

X = jax.random.normal(KEY, (1, 6, 6, 2))

RELUS = {
    "jax.nn": jax.nn.relu,
    "nnx": nnx.relu,
    "maximum": lambda x: jnp.maximum(0, x),
    "minimum": lambda x: -jnp.minimum(-x, 0),
    "where": lambda x: jnp.where(x > 0, x, 0),
    "where, reversed": lambda x: jnp.where(x <= 0, 0, x),
    "gate": lambda x: x * (x > 0),
    "clip": lambda x: jnp.clip(x, 0),
    "leaky, with no leak": lambda x: jax.nn.leaky_relu(x, 0.0),
    "in jit and remat": jax.jit(jax.checkpoint(jax.nn.relu)),
    "in scan": lambda x: lax.scan(lambda c, _: (jax.nn.relu(c), None), x, length=1)[0],
    "in cond": lambda x: lax.cond(x.size > 0, jax.nn.relu, jnp.sin, x),
}
OTHERS = {
    "relu6": lambda x: jax.nn.relu6(4 * x),
    "clamp": lambda x: lax.clamp(-0.5, x, 0.5),
    "hard_tanh": jax.nn.hard_tanh,
    "max over axes": lambda x: x.max((1, 2)),
    "flax pool": lambda x: linen.max_pool(x, (3, 3), (2, 2), "SAME"),
    "equinox pool": jax.vmap(lambda x: eqx.nn.MaxPool2d(2, 2)(x.transpose(2, 0, 1))),
}


def outputs_and_gradient(fn, temperature=None):
    def both(x):
        y, pull = jax.vjp(fn if temperature is None else smoothed(fn, jnp.float32(temperature)), x)
        return y, pull(jnp.ones_like(y))[0]

    return jax.jit(both)(X)


@pytest.mark.parametrize("name", RELUS)
def test_every_way_to_write_a_relu_gets_the_same_soft_derivative(name):
    y, gradient = outputs_and_gradient(RELUS[name], 0.2)
    u = X / (0.2 * np.sqrt(np.mean(X**2)))
    np.testing.assert_array_equal(y, np.maximum(X, 0))
    np.testing.assert_allclose(gradient, 0.5 + 0.5 * u / (1 + np.abs(u)), atol=1e-6)


@pytest.mark.parametrize("name", OTHERS)
def test_clips_and_pools_are_soft_when_warm_and_exact_when_cold(name):
    exact_y, exact = outputs_and_gradient(OTHERS[name])
    y, warm = outputs_and_gradient(OTHERS[name], 0.2)
    np.testing.assert_array_equal(y, exact_y)
    assert (exact == 0).any()
    assert np.mean(warm > 0) > np.mean(exact > 0)
    np.testing.assert_allclose(outputs_and_gradient(OTHERS[name], 0.0)[1], exact, atol=1e-6)
    if "pool" in name or "max" in name:
        assert float(warm.sum()) == pytest.approx(float(exact.sum()), rel=1e-5)


@jax.custom_jvp
def relu(x):
    return jnp.maximum(x, 0)


relu.defjvp(lambda primals, tangents: (relu(*primals), 3 * tangents[0]))


@pytest.mark.parametrize(
    "fn",
    [
        relu,
        jrb.bpda(jax.nn.relu),
        jnp.tanh,
        lambda x: jax.nn.softmax(x)[..., 0],
        lambda x: jnp.where(x > 0, 1.0, x**2),
    ],
)
def test_a_users_derivative_and_smooth_functions_are_left_alone(fn):
    np.testing.assert_allclose(
        outputs_and_gradient(fn, 0.5)[1], outputs_and_gradient(fn)[1], atol=1e-6
    )


def test_smoothing_finds_a_unit_that_is_off_at_every_start():
    def score(x):
        units = jax.nn.relu(jnp.stack([x.mean(1) - 0.58, -x.mean(1)], axis=1))
        return 100 * units[:, 0] - 1

    model, x = jrb.from_function(score, output="binary_logit"), np.full((4, 50), 0.5, np.float32)
    plain, soft = (
        jrb.evaluate(
            model, jrb.Linf(0.1), x, [0] * 4, key=KEY, preset="quick", checks=False, adapt=adapt
        )
        for adapt in (False, True)
    )
    assert (plain.counts.n_flipped, soft.counts.n_flipped) == (0, 4)


@pytest.mark.parametrize("kind", ["a callback", "no batch of one"])
def test_a_model_that_resists_vmap_is_still_attacked(kind):
    def defended(params, x):
        if kind == "no batch of one":
            return affine(params, x).squeeze()
        stage = jrb.bpda(
            lambda x: jax.pure_callback(np.copy, jax.ShapeDtypeStruct(x.shape, x.dtype), x)
        )
        return affine(params, jax.nn.relu(stage(x)))

    _, x, y = linear()
    model = jrb.from_function(defended, linear_params())
    report = jrb.evaluate(model, jrb.Linf(0.3), x, y, key=KEY, preset="quick", checks=False)
    assert report.counts.n_survivors == 0
    assert ("smoothing" in report.attacks[0].settings) == (kind == "a callback")
