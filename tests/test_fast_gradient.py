"""The rewritten gradient must equal `jax.grad`, whatever form the model takes."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxrobust as jrb
from jaxrobust.program.interpreter import equations
from jaxrobust.transforms.fast import fast_on_cpu, plain_layout
from tests.models import KEY, cnn


def assert_same(layer, x):
    def value_and_gradient(x):
        y, pull = jax.vjp(layer, x)
        return y, pull(jnp.cos(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape))[0]

    both = jax.jit(lambda x: (fast_on_cpu(value_and_gradient, x)(x), value_and_gradient(x)))
    for fast, plain in zip(*both(x), strict=True):
        np.testing.assert_allclose(fast, plain, atol=2e-5 * np.abs(plain).max())


@pytest.mark.parametrize("seed", range(40))
def test_random_convolutions(seed):
    rng = np.random.default_rng(seed)
    space = "HWD"[: rng.choice([1, 2, 2, 2, 2, 2, 3])]

    def each(*options):
        return tuple(rng.choice(options, len(space)).tolist())

    groups = rng.choice([1, 1, 1, 1, 2])
    inputs, outputs = rng.choice([1, 3, 6, 12]), rng.choice([1, 4, 24]) * groups
    layouts = ["".join(rng.permutation(list(axes + space))) for axes in ("NC", "IO", "NC")]
    image = dict(zip(space, each(12, 13, 17), strict=True), N=2, C=inputs * groups)
    taps = dict(zip(space, each(1, 2, 3, 4, 5), strict=True), I=inputs, O=outputs)
    x = rng.normal(size=[image[axis] for axis in layouts[0]]).astype(np.float32)
    kernel = rng.normal(size=[taps[axis] for axis in layouts[1]]).astype(np.float32)
    strides, padding = each(1, 2, 3), list(zip(each(-1, 0, 1, 2, 4), each(0, 1, 3), strict=True))
    spread, dilation = (
        (each(1, 2, 3) if seed % 6 == 0 else None),
        (each(1, 2) if seed % 5 == 0 else None),
    )
    settings = strides, padding, spread, dilation, tuple(layouts), int(groups)
    assert_same(lambda x: lax.conv_general_dilated(x, kernel, *settings), x)


@pytest.mark.parametrize(
    ("size", "strides", "padding"),
    [
        (3, (1, 1), ((1, 1), (1, 1))),
        (3, (1, 1), ((0, 3), (-1, 0))),
        (3, (2, 2), ((1, 1), (0, 1))),
        (1, (2, 3), ((0, 0), (0, 0))),
        (5, (2, 3), ((2, 2), (1, 2))),
    ],
)
def test_convolutions_with_many_channels(size, strides, padding):
    x, kernel = (jax.random.normal(KEY, s) for s in [(2, 64, 7, 10), (72, 64, size, size)])
    assert_same(lambda x: lax.conv_general_dilated(x, kernel, strides, padding), x)


@pytest.mark.parametrize(
    ("window", "strides", "padding"),
    [
        ((1, 2, 2, 1), (1, 2, 2, 1), "VALID"),
        ((1, 3, 3, 1), (1, 2, 2, 1), "SAME"),
        ((1, 1, 3, 2), (1, 1, 1, 3), ((0, 0), (0, 0), (1, 1), (1, 0))),
        ((1, 5, 5, 1), (1, 2, 2, 1), "VALID"),
    ],
)
def test_max_pooling_with_ties(window, strides, padding):
    x = jax.random.randint(KEY, (2, 7, 9, 5), -2, 2).astype(jnp.float32)
    assert_same(lambda x: lax.reduce_window(x, -jnp.inf, lax.max, window, strides, padding), x)


def conv(x, kernel=None):
    kernel = jnp.sin(jnp.arange(81.0)).reshape(3, 3, 3, 3) / 4 if kernel is None else kernel
    return jnp.tanh(lax.conv(x, kernel, (1, 1), "SAME"))


@jax.custom_vjp
def doubled_gradient(x):
    return conv(x)


doubled_gradient.defvjp(lambda x: (conv(x), x), lambda x, g: jax.vjp(conv, x)[1](2 * g))

CHANNELS_LAST = ("NHWC", "HWIO", "NHWC")
WRAPPED = {
    "jit": jax.jit(conv),
    "remat": jax.checkpoint(conv),
    "scan": lambda x: lax.scan(lambda c, s: (conv(c) * s + x, c), x, jnp.arange(2.0), reverse=True)[
        1
    ],
    "cond": lambda x: lax.cond(x.sum() > 0, conv, lambda x: -conv(x), x),
    "vmap": jax.vmap(lambda row: conv(row[None])[0]),
    "custom_vjp": doubled_gradient,
    "while under bpda": jrb.bpda(
        lambda x: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, conv(c[1])), (0, x))[1],
        conv,
    ),
    "transposed by the model": lambda x: lax.conv_general_dilated(
        x.transpose(0, 2, 3, 1), jnp.ones((3, 3, 3, 3)), (1, 1), "SAME", None, None, CHANNELS_LAST
    ).transpose(0, 3, 1, 2),
    "kernel from the input": lambda x: conv(x, x[:, :, :3, :3]),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_convolutions_inside_other_constructs(name):
    assert_same(WRAPPED[name], jax.random.normal(KEY, (3, 3, 6, 6)))


def test_the_switch_decides_whether_the_search_is_rewritten_and_not_what_it_finds():
    model, x, y = cnn()

    def attack(fast):
        return jrb.run(jrb.PGD(5), model, jrb.Linf(0.02), x, y, key=KEY, fast_gradient=fast)

    def slow_pools(fast):
        found = equations(jax.make_jaxpr(lambda: attack(fast))())
        return sum(eqn.primitive.name == "select_and_scatter_add" for eqn in found)

    assert (slow_pools(True), slow_pools(False)) == (1, 2)  # One is the accelerators' branch.
    np.testing.assert_array_equal(attack(True).success, attack(False).success)


LAYERS = {
    "NCHW": ((2, 6, 9, 9), (4, 6, 3, 3), {}),
    "grouped": ((2, 6, 9, 9), (4, 3, 3, 3), {"feature_group_count": 2}),
    "dilated": ((2, 6, 9, 9), (4, 6, 3, 2), {"rhs_dilation": (2, 1), "lhs_dilation": (1, 2)}),
    "1-D": ((2, 6, 9), (4, 6, 3), {}),
    "3-D": ((2, 3, 5, 6, 7), (4, 3, 3, 2, 1), {}),
    "permuted": ((9, 2, 6, 8), (6, 3, 2, 4), {"dimension_numbers": ("WNCH", "IHWO", "CWNH")}),
}


def twice_in_a_loop(fn, x):
    def step(i, total):
        return total + fn(x * (i + 1).astype(x.dtype))

    return lax.fori_loop(0, 2, step, jnp.zeros_like(jax.eval_shape(fn, x)))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("name", LAYERS)
def test_the_plain_layout_gives_the_very_same_outputs(name, dtype):
    shape, taps, options = LAYERS[name]
    x, kernel = (jax.random.normal(KEY, size, dtype) for size in (shape, taps))
    strides, padding = (1,) * (x.ndim - 2), [(1, 1)] * (x.ndim - 2)

    def layer(x):
        return lax.conv_general_dilated(x, kernel, strides, padding, **options)

    np.testing.assert_array_equal(jax.jit(plain_layout(layer))(x), jax.jit(layer)(x), strict=True)


@pytest.mark.parametrize("name", WRAPPED)
def test_the_plain_layout_survives_compilation_inside_a_loop(name):
    x = jax.random.normal(KEY, (3, 3, 6, 6))
    compiled = jax.jit(lambda x: twice_in_a_loop(plain_layout(WRAPPED[name]), x)).lower(x).compile()
    assert set(re.findall(r"dim_labels=([\w>-]+)", compiled.as_text())) == {"b01f_01io->b01f"}
    np.testing.assert_allclose(compiled(x), twice_in_a_loop(WRAPPED[name], x), atol=1e-5)
