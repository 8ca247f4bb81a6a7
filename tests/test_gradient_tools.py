import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import export

import jaxrobust as jrb
from tests.models import KEY


def test_cross_entropy_matches_optax_and_dlr_its_formula():
    logits, y = jnp.array([[3.0, 1.0, 2.0, -1.0], [0.0, 5.0, 1.0, 2.0]]), jnp.array([0, 2])
    expected = optax.softmax_cross_entropy_with_integer_labels(logits, y)
    np.testing.assert_allclose(jrb.cross_entropy(logits, y), expected, rtol=1e-6)
    np.testing.assert_allclose(jrb.log_odds(logits, y), np.log(np.expm1(expected)), rtol=1e-5)
    np.testing.assert_allclose(jrb.margin(logits, y), [-1, 4])
    np.testing.assert_allclose(jrb.dlr(logits, y), [-1 / 2, 4 / 4])
    np.testing.assert_allclose(jrb.dlr(logits, y, jnp.array([1, -1])), [-2 / 3, 4 / 4])


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_losses_of_narrow_logits_are_taken_in_float32(dtype):
    loss = jrb.cross_entropy(jnp.array([[20.0, 0.0]], dtype), jnp.array([0]))
    assert loss.dtype == jnp.float32
    np.testing.assert_allclose(loss, np.exp(-20), rtol=1e-5)


def test_bpda_keeps_the_forward_pass_bit_for_bit():
    x = jax.random.normal(KEY, (1000,)) * 1e3
    stage = jrb.bpda(lambda x: jnp.sin(jnp.round(x)), jnp.log)  # The surrogate is NaN below zero.
    np.testing.assert_array_equal(stage(x), jnp.sin(jnp.round(x)))


def test_two_bpda_stages_follow_the_chain_rule_each_at_its_own_input():
    first, second = jrb.bpda(jnp.floor, jnp.square), jrb.bpda(jnp.sign, jnp.sin)
    x, expected = 2.5, np.cos(2.0) * 2 * 2.5
    assert jax.jit(jax.grad(lambda x: second(first(x))))(x) == pytest.approx(expected)
    assert jax.jvp(lambda x: second(first(x)), (x,), (1.0,))[1] == pytest.approx(expected)


def test_bpda_passes_weights_and_keys_through_and_may_close_over_tracers():
    def loss(x, w):
        def defence(x, scale, key):
            return jax.lax.while_loop(lambda v: v < 9, lambda v: v + w, x * scale)

        return jrb.bpda(defence, lambda x, scale, key: x * scale * w)(x, 2.0, key=KEY)

    gradients = jax.jit(jax.vmap(jax.grad(loss, (0, 1))))(jnp.ones(2), jnp.array([3.0, 5.0]))
    np.testing.assert_allclose(gradients, [[6, 10], [2, 2]])


def test_identity_bpda_names_both_shapes_when_they_differ():
    with pytest.raises(jrb.InputError, match=r"\(2, 2\).*\(2, 4\)"):
        jrb.bpda(lambda x: x[:, ::2])(jnp.ones((2, 4)))


def test_eot_tends_to_the_mean_gradient_over_a_random_flip():
    w = jnp.array([1.0, 2.0, 5.0])

    def loss(x, key):
        return jnp.where(jax.random.bernoulli(key), x[::-1], x) @ w

    gradient = jax.jit(jax.grad(jrb.eot(loss, 4001, chunk=64)))(jnp.ones(3), KEY)
    np.testing.assert_allclose(gradient, [3, 2, 3], atol=0.1)


def test_eot_averages_losses_and_does_not_depend_on_the_chunk():
    def loss(x, key):
        return (x + jax.random.normal(key, x.shape)) ** 2

    x = jnp.arange(3.0)
    expected = np.mean([loss(x, jax.random.fold_in(KEY, i)) for i in range(11)], axis=0)
    for chunk in (1, 4, 11, 64):
        np.testing.assert_allclose(jrb.eot(loss, 11, chunk=chunk)(x, KEY), expected, rtol=1e-5)


def test_the_memory_of_an_eot_gradient_does_not_grow_with_the_draws():
    def loss(x, key):
        return jnp.sum(jnp.tanh(x * jax.random.normal(key, x.shape)))

    def scratch(samples):
        lowered = jax.jit(jax.grad(jrb.eot(loss, samples))).lower(jnp.ones(10_000), KEY)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert scratch(1024) < 1.1 * scratch(32)


@pytest.mark.parametrize("chunk", [1, 12, 256])
def test_central_differences_match_the_closed_form(chunk):
    x, y = jax.random.uniform(KEY, (3, 2, 4)), jnp.arange(1.0, 4.0)

    def f(x):
        return y * jnp.sum(jnp.sin(x), axis=(1, 2))

    exact = y[:, None] * jnp.cos(x).reshape(3, -1)
    at = np.array([[0, 7, 3, 3, 1], [1, 2, 3, 4, 5], [6, 0, 0, 2, 7]])
    found = jax.jit(lambda x, at, h: jrb.central_differences(f, x, at, h, chunk=chunk))(x, at, 1e-2)
    np.testing.assert_allclose(found, np.take_along_axis(exact, at, 1), rtol=1e-3)
    directions = jax.random.normal(KEY, (3, 5, 2, 4))
    along = np.einsum("nkd,nd->nk", directions.reshape(3, 5, -1), exact)
    found = jrb.central_differences(f, x, directions, 1e-2, chunk=chunk)
    np.testing.assert_allclose(found, along, atol=2e-3)


def test_central_differences_divide_by_the_step_really_taken():
    found = jrb.central_differences(lambda x: x[:, 0] - 300, jnp.array([[300.0]]), [[0]], 1e-4)
    assert found.item() == 1


def test_central_differences_ask_accelerators_for_the_highest_precision():
    def differences(x):
        return jrb.central_differences(lambda x: x @ jnp.ones(4), x, [[0]], 0.1)

    assert (
        "HIGHEST"
        in export.export(jax.jit(differences), platforms=["tpu"])(jnp.ones((1, 4))).mlir_module()
    )


@pytest.mark.parametrize(
    ("f", "at", "step", "message"),
    [
        (jnp.sum, [[0]], 0.1, "one number a row"),
        (lambda x: x[:, 0], [[4]], 0.1, "4 features"),
        (lambda x: x[:, 0], [0], 0.1, "coordinates must be"),
        (lambda x: x[:, 0], [[0]], 0, "above zero"),
    ],
)
def test_central_differences_refuse_bad_input(f, at, step, message):
    with pytest.raises(jrb.InputError, match=message):
        jrb.central_differences(f, jnp.ones((1, 4)), at, step)
