"""`output_bounds` holds every point that sampling, enumeration or an attack can find."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from jax import lax

import jaxrobust as jrb
from jaxrobust.certificates import propagation
from jaxrobust.transforms import convolution

METHODS = ["interval", "crown"]
THREATS = [jrb.Linf(0.15), jrb.L2(0.3), jrb.L1(0.5)]


def normal(seed, *shape):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def rows(seed, *shape):
    return np.random.default_rng(seed).random(shape, np.float32)


def pool(x, start, combine, size=2, stride=2, padding="VALID"):
    return lax.reduce_window(x, start, combine, (1, size, size, 1), (1, stride, stride, 1), padding)


def conv(x, kernel, stride=1, **options):
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        x, kernel, (stride, stride), "SAME", dimension_numbers=layout, **options
    )


@jax.custom_vjp
def misleading(x):
    return 3 * x


misleading.defvjp(lambda x: (3 * x, None), lambda _, cotangent: (-cotangent,))

ACTIVATIONS = [
    jax.nn.relu,
    jax.nn.relu6,
    jax.nn.leaky_relu,
    jax.nn.elu,
    jax.nn.selu,
    jax.nn.celu,
    jax.nn.softplus,
    jax.nn.log_sigmoid,
    jax.nn.sigmoid,
    jax.nn.hard_sigmoid,
    jax.nn.hard_tanh,
    jnp.tanh,
    jnp.abs,
    lambda x: jax.nn.leaky_relu(x, -2.0),
    lambda x: jax.nn.elu(x, 3.0),
    lambda x: lax.clamp(-0.5, x, 0.25),
    lambda x: jnp.where(x > 0.5, x, 0),
    lambda x: jnp.where(x <= 0, -1.0, 1.0),
    lambda x: jnp.where(x < 1, -2 * jnp.tanh(-3 * x), x),
]
OTHERS = [
    lambda h: pool(h, -jnp.inf, lax.max),
    lambda h: pool(h, -jnp.inf, lax.max, 3, 1, "SAME"),
    lambda h: pool(h, jnp.inf, lax.min, 3, 2, "SAME"),
    lambda h: pool(h, 0.0, lax.add, 3, 2, "SAME") / 9,
    lambda h: h.max((1, 2)) - h.min((1, 2)) + h.mean((1, 2)),
    lambda h: jnp.maximum(h, -h[:, ::-1]) - jnp.minimum(h[..., :1], h[..., 1:]),
    lambda h: conv(h, normal(0, 3, 3, 1, 4), 2, feature_group_count=2, rhs_dilation=(2, 2)),
    lambda h: lax.conv_transpose(h, normal(0, 2, 2, 2, 1), (2, 2), "VALID"),
    lambda h: h @ np.int8([[-128, 3], [2, -1]]) / 64,
    lambda h: (h - normal(1, 2)) / -np.float32([2, 0.5]) + h + h,
    lambda h: jnp.pad(h, ((0, 0), (1, 1), (0, 0), (0, 0)), constant_values=-2),
    lambda h: jnp.concatenate([*jnp.split(h, 2, 1)[::-1], jnp.ones_like(h)], 1),
    lambda h: jnp.tile(jnp.stack([h, -h], 1), 2).swapaxes(1, 2),
    lambda h: jnp.take(h, jnp.array([0, 0, 3]), 1) + lax.dynamic_slice_in_dim(h, 1, 3, 1),
    lambda h: jnp.where(normal(2, 4, 4, 2) > 0, h, 2.0) + jnp.unstack(h, axis=1)[1][:, None],
    lambda h: misleading(h) + lax.stop_gradient(h) + jrb.bpda(jnp.tanh, jnp.sin)(h),
    lambda h: (
        jax.checkpoint(jax.jit(jnp.tanh))(h) + jnp.einsum("oc,nhwc->nhwo", normal(3, 2, 2), h)
    ),
]


def through_activations(seed, x):
    """Each activation has outputs of its own, so that one's slack cannot hide another's fault."""
    hidden = 4 * (x - 0.5) @ normal(seed, 3, 4) + normal(seed, 4)
    each = jnp.stack([activation(hidden) for activation in ACTIVATIONS], 1)
    return jnp.concatenate([each, each @ normal(seed + 1, 4, 2) - hidden[:, None, :2] / 2], -1)


def through_others(seed, x):
    hidden = conv((x @ normal(seed, 3, 16)).reshape(-1, 4, 4, 1), normal(seed, 2, 2, 1, 2))
    flat = [operation(hidden).reshape(len(x), -1) for operation in OTHERS]
    return jnp.concatenate([each @ normal(seed, each.shape[1], 2) for each in flat], 1)


def residual(w, x):
    first = jax.nn.relu(x @ w[0] + 0.1)
    second = jax.nn.relu(first @ w[1] - 0.1) + first
    return jnp.tanh(second @ w[2]) @ w[3]


def residual_weights(seed):
    return [normal(seed + n, *s) for n, s in enumerate([(3, 8), (8, 8), (8, 8), (8, 3)])]


def outputs_within(model, threat, x):
    """On a grid over each row's threat, which is projected so that its boundary is dense too."""
    steps = np.linspace(-1, 1, 17, dtype=np.float32) * threat.eps
    grid = np.array(list(itertools.product(steps, repeat=x.shape[1])))
    return np.asarray(outputs_at(model.traced(x), threat, x, grid))


@jax.jit
def outputs_at(model, threat, x, moves):
    return jax.vmap(lambda row: model(jax.vmap(threat.project, (0, None))(row + moves, row)))(x)


def assert_within(outputs, lower, upper):
    assert np.isfinite([lower, upper]).all()
    assert (outputs.min(1) >= lower).all()
    assert (outputs.max(1) <= upper).all()


@pytest.mark.parametrize("network", [through_activations, through_others])
def test_no_point_of_a_grid_escapes_through_any_operation(network):
    """CROWN's bounds are cut down to the intervals, so a fault in either shows."""
    model = jrb.from_function(lambda x: network(0, x))
    for seed, eps in enumerate([0.0, 1e-4, 0.02, 0.15, 1.0]):
        x, threat = rows(seed, 12, 3), jrb.Linf(eps)
        lower, upper = jrb.output_bounds(model, threat, x)
        assert_within(outputs_within(model, threat, x), lower, upper)
        assert eps or np.max(upper - lower) < 0.01


@pytest.mark.parametrize("threat", THREATS, ids=lambda threat: threat.name)
def test_no_sampled_or_attacked_point_escapes_from_a_deep_network(threat):
    def attacked(model, x, mix):
        def loss(x):
            return (model(x) * mix).sum(1)

        return model(jrb.perturb(jrb.PGD(20), loss, threat, x, key=jax.random.key(0)))

    attack = jax.jit(jax.vmap(attacked, (None, None, 0), 1))
    for seed in range(5):
        model, x = jrb.from_function(residual, residual_weights(seed)), rows(seed, 12, 3)
        found = attack(model, x, np.float32([*np.eye(3), *-np.eye(3)]))
        outputs = np.concatenate([outputs_within(model, threat, x), found], 1)
        loose, tight = (jrb.output_bounds(model, threat, x, method=each) for each in METHODS)
        assert_within(outputs, *loose)
        assert_within(outputs, *tight)
        assert np.sum(tight[1] - tight[0]) < 0.95 * np.sum(loose[1] - loose[0])


def highest(gain, threat, x, eps, free):
    """The most that a linear function gains over one row's threat, by SciPy's solvers."""
    room = np.where(gain > 0, 1 - x, x).astype(np.float64) * free
    gain = np.abs(gain).astype(np.float64)
    if threat is jrb.Linf:
        return gain @ np.minimum(room, eps)
    limits = list(zip(0 * room, room, strict=True))
    if threat is jrb.L1:
        return -scipy.optimize.linprog(-gain, [np.ones(len(x))], [eps], bounds=limits).fun
    ball = {"type": "ineq", "fun": lambda move: eps**2 - move @ move}
    options = {"bounds": limits, "constraints": ball, "tol": 1e-10}
    return -scipy.optimize.minimize(lambda move: -gain @ move, 0 * room, **options).fun


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("threat", [jrb.Linf, jrb.L2, jrb.L1])
def test_a_linear_models_bounds_are_exact_with_bounds_masks_and_a_radius_for_each_row(
    threat, method
):
    first, second, x = normal(0, 6, 5), normal(1, 5, 2), rows(0, 4, 6)
    eps, free = np.float32([0, 0.3, 0.8, 9]), rows(1, 4, 6) > 0.2
    model = jrb.from_function(lambda x, shift: (x @ first + shift) @ second)
    shift = normal(2, 4, 5)
    given = threat(jrb.PerRow(eps), mask=jrb.PerRow(free))
    lower, upper = jrb.output_bounds(model, given, x, method=method, context=shift)
    for sign, bound in ((1, upper), (-1, lower)):
        gains = [
            [highest(sign * column, threat, *row) for column in (first @ second).T]
            for row in zip(x, eps, free, strict=True)
        ]
        exact = (x @ first + shift) @ second + sign * np.array(gains)
        np.testing.assert_allclose(bound, exact, atol=2e-4)


def test_one_relu_has_the_lines_of_the_paper():
    model = jrb.from_function(lambda x: jax.nn.relu(x) - x / 4)
    lower, upper = jrb.output_bounds(model, jrb.Linf(2.0, None), np.float32([[1], [-1]]))
    # On [-1, 3] the lines are x and 3 (x + 1) / 4. On [-3, 1] they are 0 and (x + 3) / 4.
    np.testing.assert_allclose(lower[:, 0], [-0.75, -0.25], atol=1e-4)
    np.testing.assert_allclose(upper[:, 0], [2.25, 0.75], atol=1e-4)


def test_units_that_are_bounded_in_groups_get_nearly_the_same_bounds(monkeypatch):
    def network(w, x):
        return jax.nn.relu(jax.nn.relu(x @ w[0] - 0.3) @ w[1]) @ w[3]

    model, x = jrb.from_function(network, residual_weights(0)), rows(0, 12, 3)
    whole = jrb.output_bounds(model, jrb.Linf(0.1), x)
    monkeypatch.setattr(propagation, "_MOST_UNITS", 3)
    grouped = jrb.output_bounds(model, jrb.Linf(0.1), x[:11])
    assert_within(outputs_within(model, jrb.Linf(0.1), x[:11]), *grouped)
    np.testing.assert_allclose(grouped, np.array(whole)[:, :11], atol=0.05)


def test_memory_does_not_grow_with_the_square_of_the_width():
    def temporary_bytes(width):
        def bounds(w, x):
            model = jrb.from_function(lambda x: jax.nn.relu(jax.nn.relu(x @ w) * 2 - 1) @ w.T)
            return jrb.output_bounds(model, jrb.Linf(0.1), x)

        shapes = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((3, width), (4, 3)))
        return jax.jit(bounds).lower(*shapes).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(100_000) < 100e6  # One row's coefficients, all at once, are 80 GB.


@pytest.mark.parametrize("method", METHODS)
def test_it_works_under_jit_vmap_and_grad(method):
    weights, x = residual_weights(0), rows(0, 4, 3)

    def width(scale, eps):
        model = jrb.from_function(lambda x: residual([scale * weights[0], *weights[1:]], x))
        lower, upper = jrb.output_bounds(model, jrb.L2(eps), x, method=method)
        return jnp.sum(upper - lower)

    step = np.float32([2e-3, 5e-5])  # CROWN's bounds jump where a unit changes its slope.
    moves = step * np.float32([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(width, (0, 1))))(
        *(moves + np.float32([1, 0.02])).T
    )
    differences = (values[1::2] - values[2::2]) / (2 * step)
    np.testing.assert_allclose(np.array(slopes)[:, 0], differences, rtol=0.01)


@pytest.mark.parametrize("method", METHODS)
def test_rounding_that_cancels_catastrophically_is_within_the_bounds(method):
    """In exact arithmetic each output is x. In float32 it is 0 or 1, in whichever order."""
    big = np.float32(2**23)
    terms = np.float32([big, 1, -big])

    def network(x, offset):
        one_by_one = (x + offset) - offset
        at_once = jnp.concatenate([jnp.ones_like(x), x, jnp.ones_like(x)], 1) @ terms
        return jax.nn.relu(jnp.concatenate([one_by_one, at_once[:, None]], 1))

    x, offset = np.float32([[0.4], [0.6]]), np.full((2, 1), big)
    model = jrb.from_function(network)
    lower, upper = jrb.output_bounds(model, jrb.Linf(0.01), x, method=method, context=offset)
    rounded = (x + big) - big
    assert rounded.tolist() == [[0], [1]]
    assert_within(np.stack([x, rounded], 1), lower, upper)


def test_a_long_sum_is_bounded_in_its_worst_order():
    """Added one by one to a large bias, every term is lost."""
    weights, x = np.full((1000, 1), 0.4, np.float32), np.ones((1, 1000), np.float32)
    model = jrb.from_function(lambda x: x @ weights + 2.0**23)
    lower, upper = jrb.output_bounds(model, jrb.Linf(0.0), x)
    one_by_one = np.cumsum(np.float32([2**23, *weights[:, 0]]))[-1]
    assert one_by_one == 2**23
    assert lower <= one_by_one < 2**23 + 400 <= upper


def test_a_wide_convolution_is_not_put_in_winograds_form(monkeypatch):
    monkeypatch.delattr(convolution, "winograd")
    model = jrb.from_function(lambda x: conv(x, normal(0, 3, 3, 64, 64)).sum((1, 2, 3))[:, None])
    assert np.isfinite(jrb.output_bounds(model, jrb.Linf(0.1), rows(0, 1, 4, 4, 64))).all()


def test_products_ask_for_full_precision():
    def bounds(x):
        model = jrb.from_function(residual, residual_weights(0))
        return jrb.output_bounds(model, jrb.Linf(0.1), x, method="interval")

    text = jax.jit(bounds).lower(rows(0, 2, 3)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)


@pytest.mark.parametrize("method", METHODS)
def test_nothing_is_claimed_where_a_value_may_be_nan_or_overflow(method):
    model = jrb.from_function(lambda x, scale: jnp.tanh(x * scale - x * scale))
    scale = np.float32([[1], [np.nan], [np.inf], [3e38]])
    x = np.ones((4, 1), np.float32)
    lower, upper = jrb.output_bounds(model, jrb.Linf(0.5, None), x, method=method, context=scale)
    assert np.isfinite([lower[0], upper[0]]).all()
    assert (lower[1:] == -np.inf).all()
    assert (upper[1:] == np.inf).all()


def test_every_point_that_a_discrete_threat_accepts_is_covered():
    x, point = np.float32([[0.5]]), np.float32([0.75])
    threat = jrb.Linf(0.24999, levels=5)
    assert threat.contains(point, x[0])
    assert jrb.output_bounds(jrb.from_function(lambda x: x), threat, x)[1] >= 0.75


REFUSED = {
    "'sin'": jnp.sin,
    "'mul' of several": lambda x: x * (x > 0),
    "'mul' of several values that depend on the input, in (gelu|silu)": jax.nn.silu,
    "'div'": lambda x: 1 / x,
    "'dot_general' of several": lambda x: x @ x.T @ x,
    "'round'": lambda x: jrb.bpda(jnp.round)(x),
    "'convert_element_type' from int32": lambda x: x.astype(int).astype(float),
    "in bfloat16": lambda x: x.astype(jnp.bfloat16).astype(float),
    "'reduce_precision'": lambda x: lax.reduce_precision(x, 5, 10),
    "'select_n' of several": lambda x: jnp.where(x[:, ::-1] > 0.5, x, 0),
    "'select_n'": lambda x: jnp.where(x > 0.5, x + 1e8 - 1e8, 0),
    "'gather'": lambda x: jnp.arange(3.0)[x.argmax(1)][:, None],
    "'scan'": lambda x: lax.scan(lambda h, _: (2 * h, None), x, length=2)[0],
    "'dot_general'": lambda x: jnp.dot(x, np.eye(3), precision="BF16_BF16_F32"),
    "'div', in softmax, .* without it": lambda x: jax.nn.softmax(x),
}


@pytest.mark.parametrize("words", REFUSED)
def test_any_other_operation_is_refused_by_name(words):
    with pytest.raises(jrb.InputError, match=words):
        jrb.output_bounds(jrb.from_function(REFUSED[words]), jrb.Linf(0.1), rows(0, 2, 3))


def test_a_refusal_gives_the_source_line():
    def network(x):
        return jnp.sort(x)

    line = network.__code__.co_firstlineno + 1
    with pytest.raises(jrb.InputError, match=rf"'sort' at .*test_bounds.py:{line}\b"):
        jrb.output_bounds(jrb.from_function(network), jrb.Linf(0.1), rows(0, 2, 3))


@pytest.mark.parametrize(
    ("model", "threat", "words"),
    [
        (jrb.from_function(lambda x: x - x.mean(0)), jrb.Linf(0.1), "mix the rows"),
        (jrb.from_function(lambda x, key: x, stochastic=True), jrb.Linf(0.1), "stochastic"),
        (jrb.from_function(lambda x: x, output="probabilities"), jrb.Linf(0.1), "need logits"),
        (jrb.from_numpy(lambda x: x), jrb.Linf(0.1), "outside JAX"),
        (jrb.from_function(lambda x: x), jrb.L0(1), "not for L0"),
    ],
)
def test_what_has_no_bounds_is_refused(model, threat, words):
    with pytest.raises(jrb.InputError, match=words):
        jrb.output_bounds(model, threat, rows(0, 2, 3))
