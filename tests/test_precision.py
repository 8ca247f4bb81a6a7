"""Other precisions, against NumPy's own rounding and the operations that reach the compiler."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend import core

import jaxrobust as jrb
from jaxrobust.program.interpreter import equations
from jaxrobust.transforms.precision import at_highest_precision, emulate_matmuls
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
