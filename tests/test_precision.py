"""Other precisions, against NumPy's own rounding and the operations that reach the compiler."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax
from jax.extend import core

import jaxrobust as jrb
from jaxrobust.program.interpreter import equations
from jaxrobust.transforms.precision import (
    at_highest_precision,
    emulate_matmuls,
    in_bfloat16,
    in_float32,
)
from tests.models import KEY, cnn

X, W, COTANGENT = np.random.default_rng(0).normal(size=(3, 8, 8)).astype(np.float32)
# Within its range, float16 has the mantissa of TensorFloat-32.
FORMATS = {"tensorfloat32": np.float16, "bfloat16": jnp.bfloat16}


def by_convolution(x):
    return lax.conv(x[:, :, None], W.T[:, :, None], (1,), "VALID")[:, :, 0]


@jax.custom_vjp
def by_hand(x, key, count):
    return x @ W


by_hand.defvjp(lambda x, *_: (x @ W, None), lambda _, out: (out @ W.T, None, None))

PRODUCTS = {
    "matmul": lambda x: x @ W,
    "marked as default": lambda x: jnp.einsum("ij,jk->ik", x, W, precision="default"),
    "convolution": by_convolution,
    "in a loop and a branch": lambda x: lax.map(
        lambda row: lax.cond(row[0] < 9, lambda: row @ W, lambda: row), x
    ),
    "in remat": jax.checkpoint(lambda x: x @ W),
    "in a custom derivative": lambda x: by_hand(x, KEY, 3),
    "in a declared stage": jrb.bpda(lambda x: x @ W, lambda x: x @ W),
}


def both_passes(fn):
    def run(x):
        y, pull = jax.vjp(fn, x)
        return y, *pull(COTANGENT)

    return run


def products(fn, *args):
    found = equations(jax.make_jaxpr(fn)(*args))
    return [eqn for eqn in found if eqn.primitive.name in ("dot_general", "conv_general_dilated")]


@pytest.mark.parametrize("precision", FORMATS)
@pytest.mark.parametrize("name", PRODUCTS)
def test_emulation_rounds_both_operands_in_both_passes(name, precision):
    x, w, out = (a.astype(FORMATS[precision]).astype(np.float64) for a in (X, W, COTANGENT))
    y, gradient = jax.jit(both_passes(emulate_matmuls(PRODUCTS[name], precision)))(X)
    np.testing.assert_allclose(y, x @ w, atol=2e-6)
    np.testing.assert_allclose(gradient, out @ w.T, atol=2e-6)
    assert np.abs(y - X @ W).max() > 1e-4


def test_emulation_leaves_alone_what_the_hardware_would():
    def check(fn, x=X):
        np.testing.assert_allclose(jax.jit(fn)(x), x @ W.astype(x.dtype), atol=2e-6)

    emulated = emulate_matmuls(PRODUCTS["matmul"], "bfloat16")
    check(emulate_matmuls(lambda x: jnp.dot(x, W, precision="highest"), "bfloat16"))
    check(emulate_matmuls(at_highest_precision(PRODUCTS["matmul"]), "bfloat16"))
    check(at_highest_precision(emulated))
    check(emulate_matmuls(lambda x: x @ W.astype(int), "bfloat16"), np.full((8, 8), 257, np.int32))
    with jax.default_matmul_precision("highest"):
        check(emulated)


def test_an_unknown_precision_is_refused_with_the_choices():
    with pytest.raises(jrb.InputError, match=r"tensorfloat32.*'tf32'"):
        emulate_matmuls(jnp.dot, "tf32")


@pytest.mark.parametrize("name", PRODUCTS)
def test_the_highest_precision_reaches_a_function_that_was_traced_before(name):
    traced = core.jaxpr_as_fun(jax.make_jaxpr(PRODUCTS[name])(X))
    with jax.default_matmul_precision("highest"):
        assert all("HIGHEST" not in str(eqn.params["precision"]) for eqn in products(traced, X))
    run = both_passes(at_highest_precision(lambda x: traced(x)[0]))
    assert {eqn.params["precision"] for eqn in products(run, X)} == {(lax.Precision.HIGHEST,) * 2}
    np.testing.assert_allclose(jax.jit(run)(X), [X @ W, COTANGENT @ W.T], atol=2e-6)


def test_an_emulated_model_is_attacked_as_any_other():
    model, x, y = cnn()
    emulated, attack = emulate_matmuls(model, "tensorfloat32"), jrb.PGD(10, smoothing=0.1)
    assert 0 < np.abs(emulated(x) - model(x)).max() < 2e-3
    flips = [jrb.run(attack, m, jrb.Linf(0.01), x, y, key=KEY).success for m in (model, emulated)]
    assert flips[0].any()
    assert np.sum(flips[0] != flips[1]) <= 1


def cosine(a, b):
    return np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b)


class Mixed(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.Conv(8, (3, 3), 2)((x - 0.5) / 0.25)
        x = linen.relu(linen.BatchNorm(use_running_average=True)(x))
        x = x + linen.Conv(8, (3, 3))(linen.silu(linen.GroupNorm(2)(x)))
        x = linen.avg_pool(x, (2, 2), (2, 2)).reshape(len(x), -1, 8)
        x = x + linen.SelfAttention(2)(linen.LayerNorm()(x), mask=np.tri(9, k=-1, dtype=bool))
        return linen.Dense(5)(linen.gelu(linen.Dense(16)(x)).mean(1))


@pytest.mark.parametrize("name", ["cnn", "normalisation and attention"])
def test_in_bfloat16_every_product_is_narrow_and_the_gradient_is_nearly_the_same(name):
    model, x, _ = cnn()
    model = model if name == "cnn" else jrb.from_linen(Mixed(), jax.jit(Mixed().init)(KEY, x))
    narrow = in_bfloat16(model)
    assert {v.aval.dtype.name for e in products(narrow, x) for v in e.invars} == {"bfloat16"}

    @jax.jit
    def run(model):
        return model(x), jax.grad(lambda x: model(x)[:, 0].sum())(x)

    (logits, gradient), (exact_logits, exact) = run(narrow), run(model)
    assert logits.dtype == gradient.dtype == jnp.float32
    assert np.mean(logits != logits.astype(jnp.bfloat16)) > 0.9
    np.testing.assert_allclose(logits, exact_logits, atol=0.03 * np.abs(exact_logits).max())
    assert cosine(gradient, exact) > 0.98


def test_nothing_is_widened_between_the_layers_of_a_plain_network():
    def network(x):
        x = jax.nn.relu((x @ W + W[0]) * W[1])
        return jax.nn.leaky_relu(x + x @ W).reshape(4, 16) @ W.reshape(16, 4)

    *between, last = jax.make_jaxpr(in_bfloat16(network))(X).eqns
    wide = [e for e in between if e.outvars[0].aval.dtype == jnp.float32]
    assert all(e.outvars[0].aval.size <= 8 or e.primitive.name == "reshape" for e in wide)
    assert last.outvars[0].aval.dtype == jnp.float32


FINE = np.float32(1 + 1e-4 * X)  # All of these round to 1 in bfloat16.
WHOLE = np.float32(np.arange(192, 256).reshape(8, 8))  # These are exact in it.
ACCURATE = {
    "a threshold on the input": (lambda x, h: (x > 1) * h, FINE, FINE > 1),
    "a comparison with the input": (lambda x, h: (x > h) * 1.0, FINE, FINE > 1),
    "a residual from the input": (lambda x, h: x - h, FINE, FINE - 1),
    "a sum": (lambda x, h: h.sum(), WHOLE, WHOLE.sum()),
    "a variance": (lambda x, h: (h * h).mean() - h.mean() ** 2, WHOLE, WHOLE.var()),
    "a loop's total": (
        lambda x, h: lax.scan(lambda total, row: (total + row, None), h[0], h)[0],
        WHOLE,
        WHOLE[0] + WHOLE.sum(0),
    ),
}


@pytest.mark.parametrize("name", ACCURATE)
def test_what_bfloat16_would_spoil_stays_accurate(name):
    fn, x, expected = ACCURATE[name]
    identity = np.eye(8, dtype=np.float32)[:, :, None]
    narrow = in_bfloat16(lambda x: fn(x, lax.conv(x[:, :, None], identity, (1,), "VALID")[..., 0]))
    np.testing.assert_allclose(narrow(x), expected, rtol=1e-5)


@pytest.mark.parametrize("name", PRODUCTS)
def test_in_bfloat16_reaches_products_in_control_flow_but_not_in_a_custom_derivative(name):
    narrow = in_bfloat16(PRODUCTS[name])
    dtypes = {var.aval.dtype.name for eqn in products(narrow, X) for var in eqn.invars}
    assert dtypes == {"float32" if name == "in a custom derivative" else "bfloat16"}
    np.testing.assert_allclose(jax.jit(both_passes(narrow))(X), [X @ W, COTANGENT @ W.T], atol=0.1)


def test_a_search_in_bfloat16_flips_what_one_in_float32_does():
    model, x, y = cnn()
    options = {"key": KEY, "attacks": jrb.PGD(20, smoothing=0.1), "checks": False}
    exact, narrow = (
        jrb.evaluate(model, jrb.Linf(0.01), x, y, search_model=guide, **options).counts.n_flipped
        for guide in (None, in_bfloat16(model))
    )
    assert 0 < exact < len(x)
    assert abs(narrow - exact) <= 1


def test_a_float32_copy_rounds_nothing_to_half_precision_even_in_a_loop():
    def network(w, x):
        return lax.fori_loop(0, 2, lambda _, h: jax.nn.relu(h @ w) / 2, x.astype(w.dtype))

    w = W.astype(jnp.bfloat16)
    copy = in_float32(jrb.from_function(network, w), jnp.bfloat16)
    np.testing.assert_allclose(copy(X), network(w.astype(np.float32), X), atol=1e-5, strict=True)
