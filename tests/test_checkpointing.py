"""The search's gradient through a long scan is exact, and does not keep every round."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxrobust as jrb
from jaxrobust.transforms.checkpointing import checkpointed
from tests.models import KEY, affine, linear, linear_params

_, X, Y = linear(rows=8)
HIDDEN = 2048
RNG = np.random.default_rng(0)
UP, DOWN = (np.float32(RNG.normal(size=s) / s[0]) for s in ((12, HIDDEN), (HIDDEN, 12)))


def sampler(steps):
    def apply(w, x, key):
        def step(z, key):
            return z + jax.nn.relu(z @ w[0]) @ w[1] + 0.01 * jax.random.normal(key, z.shape), None

        return affine(linear_params(), lax.scan(step, x, jax.random.split(key, steps))[0])

    return jrb.from_function(apply, (UP, DOWN), stochastic=True)


def temporary_bytes(fn):
    return jax.jit(fn).lower(X).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(("length", "reverse"), [(9, False), (36, False), (41, True)])
def test_values_and_gradients_are_unchanged(length, reverse):
    def loss(x, shifts):
        def step(z, shift):
            return jnp.sin(z + shift) + 0.5 * x, z.sum(1)

        last, sums = lax.scan(step, x, shifts, reverse=reverse)
        return last.sum() + jnp.arange(length) @ sums.mean(1)

    shifts = jnp.linspace(0, 1, length)
    lean, plain = (jax.value_and_grad(f, (0, 1))(X, shifts) for f in (checkpointed(loss), loss))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4), lean, plain)


@pytest.mark.parametrize("smoothing", [None, 0.1])
def test_the_searchs_memory_hardly_grows_with_a_samplers_steps(smoothing):
    def searching(steps):
        attack, threat = jrb.PGD(2, smoothing=smoothing), jrb.Linf(0.1)
        return lambda x: jrb.run(attack, sampler(steps), threat, x, Y, key=KEY, tile=8).x_adv

    short, long = (temporary_bytes(searching(steps)) for steps in (10, 1000))
    plain = temporary_bytes(jax.grad(lambda x: sampler(1000)(x, KEY).sum()))
    assert long < 2 * short
    assert long < plain / 50


def test_the_host_is_not_called_twice():
    calls = []

    def noted(shift):
        calls.append(shift)
        return shift

    def loss(x):
        def step(z, shift):
            return jnp.sin(z + jax.pure_callback(noted, shift, shift)), None

        return lax.scan(step, x, jnp.arange(12.0))[0].sum()

    jax.jit(jax.grad(checkpointed(loss)))(X).block_until_ready()
    assert len(calls) == 12
