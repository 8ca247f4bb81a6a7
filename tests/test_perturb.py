"""`perturb` against exact optima and closed-form derivatives, and `grid` and `eot` beside it."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from scipy.optimize import brentq

import jaxrobust as jrb
from tests.models import KEY, cnn

RNG = np.random.default_rng(0)
X = RNG.uniform(0.05, 0.95, (6, 8)).astype(np.float32)
W = RNG.normal(size=X.shape).astype(np.float32)
EPS = {"Linf": 0.2, "L2": 0.6, "L1": 1.1, "L0": 2.0}
ORDERS = {"Linf": np.inf, "L2": 2, "L1": 1, "L0": 0}


def linear_loss(x):
    return (W * x).sum(1)


def highest(norm, eps, x=X, w=W):
    """The most that each row's linear loss can be, within the ball and the unit box."""
    rises = []
    for row, slopes in zip(np.float64(x), np.float64(w), strict=True):
        room, size = np.where(slopes > 0, 1 - row, row), abs(slopes)
        if norm == "Linf":
            moves = np.minimum(room, eps)
        elif norm == "L0":
            moves = room * (np.argsort(np.argsort(-size * room)) < eps)
        elif norm == "L1":
            order, moves = np.argsort(-size), np.zeros(len(row))
            moves[order] = np.diff(np.minimum(np.cumsum(room[order]), eps), prepend=0)
        else:
            excess = lambda t, s=size, r=room: np.linalg.norm(np.minimum(t * s, r)) - eps  # noqa: E731
            moves = np.minimum(brentq(excess, 0, 1e6, xtol=1e-14) * size, room)
        rises.append(slopes @ row + size @ moves)
    return np.array(rises)


# The least share of the possible rise that each must reach, in the mean over the rows.
CONTRACT = {
    "FGSM": (jrb.FGSM(), {"Linf": 0.999, "L2": 0.85, "L1": 0.7, "L0": 0.8}),
    "PGD": (jrb.PGD(60, 2), {"Linf": 0.999, "L2": 0.999, "L1": 0.999, "L0": 0.9}),
    "APGD": (jrb.APGD(60), {"Linf": 0.999, "L2": 0.999, "L1": 0.95}),
    "MIM": (jrb.MIM(60), {"Linf": 0.999, "L2": 0.99, "L1": 0.95, "L0": 0.6}),
    "FMN": (jrb.FMN(100), {"Linf": 0.9, "L2": 0.9, "L1": 0.9, "L0": 0.6}),
    "DDN": (jrb.DDN(100), {"L2": 0.9}),
    "TableSearch": (jrb.TableSearch(), {"Linf": 0.999, "L2": 0.95, "L1": 0.95, "L0": 0.999}),
    "Square": (jrb.Square(500), {"Linf": 0.999, "L2": 0.7}),
    "NES": (jrb.NES(1000), {"Linf": 0.7, "L2": 0.7, "L1": 0.5, "L0": 0.3}),
    "SPSA": (jrb.SPSA(1000), {"Linf": 0.7, "L2": 0.7, "L1": 0.5, "L0": 0.3}),
    "CoordinateDifferences": (jrb.CoordinateDifferences(1000), {"Linf": 0.9, "L2": 0.9}),
    "RandomNoise": (jrb.RandomNoise(300), {"Linf": 0.5, "L2": 0.5, "L1": 0.3, "L0": 0.3}),
}


@pytest.mark.parametrize(
    ("name", "norm"), [(name, norm) for name, (_, shares) in CONTRACT.items() for norm in shares]
)
def test_every_attack_nears_the_exact_optimum_and_keeps_to_the_threat(name, norm):
    attack, shares = CONTRACT[name]
    threat = getattr(jrb, norm)(EPS[norm])
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        found = jax.jit(lambda x: jrb.perturb(attack, linear_loss, threat, x, key=KEY))(X)
    found = np.asarray(found)
    assert ((found >= 0) & (found <= 1)).all()
    assert np.linalg.norm(found - X, ORDERS[norm], axis=1).max() <= EPS[norm] * (1 + 1e-5)
    reached = (linear_loss(found) - linear_loss(X)) / (highest(norm, EPS[norm]) - linear_loss(X))
    assert shares[norm] <= reached.mean() <= 1 + 1e-4


@pytest.mark.parametrize("norm", ["Linf", "L2", "L1"])
@pytest.mark.parametrize("unroll", [False, True])
def test_the_highest_loss_has_its_true_derivative_in_eps_x_and_the_weights(norm, unroll):
    def worst(eps, x, w):
        def loss(x):
            return (w * x).sum(1)

        attack = jrb.PGD(150, step_size=1.0, start="clean")
        threat = getattr(jrb, norm)(eps)
        return loss(jrb.perturb(attack, loss, threat, x, key=KEY, unroll=unroll)).sum()

    at = EPS[norm], X, W
    gradients = jax.jit(jax.grad(worst, (0, 1, 2)))(*at)
    for number, gradient in enumerate(gradients):
        direction = np.random.default_rng(number).normal(size=np.shape(gradient))

        def exact(step, number=number, direction=direction):
            moved = [np.float64(argument) for argument in at]
            moved[number] = moved[number] + step * direction
            return highest(norm, *moved).sum()

        slope = (exact(1e-6) - exact(-1e-6)) / 2e-6
        assert np.sum(gradient * direction) == pytest.approx(slope, rel=0.01, abs=0.01)


@pytest.mark.parametrize("norm", ["L2", "L1"])
def test_an_unrolled_search_that_has_not_converged_agrees_with_differences(norm):
    def after_three_steps(x):
        def loss(x):
            return jnp.sin(W * x + x.sum(1, keepdims=True)).sum(1)

        attack = jrb.PGD(3, step_size=0.5, start="clean")
        threat = getattr(jrb, norm)(0.1, bounds=None)
        return (jrb.perturb(attack, loss, threat, x, key=KEY, unroll=True) ** 2).sum(1)

    gradient = jax.jit(jax.grad(lambda x: after_three_steps(x).sum()))(X)
    coordinates = np.tile(np.arange(8), (len(X), 1))
    slopes = jax.jit(lambda x: jrb.central_differences(after_three_steps, x, coordinates, 1e-3))(X)
    assert np.median(abs(gradient - slopes)) < 2e-3
    assert np.median(abs(gradient - 2 * X)) > 1e-2


def test_it_keeps_each_rows_best_point_and_not_its_last():
    def peak(x):
        return -abs(x[:, 0] - 0.55)

    attack = jrb.PGD(2, step_size=0.3, start="clean")
    found = jrb.perturb(attack, peak, jrb.Linf(0.2), np.float32([[0.5], [0.4]]), key=KEY)
    np.testing.assert_allclose(found[:, 0], [0.56, 0.52], atol=1e-6)


def test_restarts_leave_a_local_maximum():
    def two_peaks(x):
        return jnp.maximum(x[:, 0] - 0.55, 3 * (0.4 - x[:, 0]))

    def share_at_the_higher(restarts):
        x = np.full((64, 1), 0.5, np.float32)
        return np.mean(
            jrb.perturb(jrb.PGD(5, restarts), two_peaks, jrb.Linf(0.2), x, key=KEY) < 0.5
        )

    assert share_at_the_higher(1) < 0.7
    assert share_at_the_higher(30) == 1


def test_a_tree_has_a_threat_for_each_part_and_none_freezes_one():
    x = {"image": X, "gain": np.ones(6, np.float32), "meta": {"ids": np.arange(6), "name": "a"}}
    threats = {
        "image": jrb.Linf(jrb.PerRow(np.linspace(0, 0.04, 6))),
        "gain": jrb.L2(0.5, bounds=None),
        "meta": None,
    }
    found = jrb.perturb(
        jrb.PGD(9), lambda x: linear_loss(x["image"]) - x["gain"], threats, x, key=KEY
    )
    expected = X + np.linspace(0, 0.04, 6)[:, None] * np.sign(W)
    np.testing.assert_allclose(found["image"], expected, atol=1e-6)
    np.testing.assert_allclose(found["gain"], 0.5, atol=1e-6)
    assert found["meta"]["ids"] is x["meta"]["ids"]


def test_without_rows_each_leaf_is_one_point():
    def loss(weights):
        return jnp.vdot(W, weights["w"]) - weights["b"]

    weights, threat = {"w": np.zeros_like(W), "b": 1.0}, jrb.L2(0.5, bounds=None)
    found = jrb.perturb(jrb.PGD(30), loss, threat, weights, key=KEY, rows=False)
    np.testing.assert_allclose(found["w"], 0.5 * W / np.linalg.norm(W), atol=1e-3)
    assert found["b"] == pytest.approx(0.5)


def test_eot_finds_the_optimum_of_the_mean_where_one_draw_does_not():
    def noisy(x, key):
        return ((np.sign(W) + 3 * jax.random.normal(key, W.shape)) * x).sum(1)

    @jax.jit
    def share_right(attack):
        found = jrb.perturb(attack, noisy, jrb.Linf(0.04), X, key=KEY, stochastic=True)
        return jnp.mean(jnp.sign(found - X) == np.sign(W))

    one, many = jax.vmap(share_right)(jrb.grid(jrb.PGD(1, start="clean"), eot_samples=[1, 200]))
    assert one < 0.85
    assert many == 1


def test_bpda_and_scores_pass_a_step_that_has_no_gradient():
    def rise(attack, stage):
        found = jrb.perturb(attack, lambda x: linear_loss(stage(x)), jrb.Linf(0.2), X, key=KEY)
        return np.sum(linear_loss(found) - linear_loss(X))

    def rounded(x):
        return jnp.round(64 * x) / 64

    def on_host(x):
        return jax.pure_callback(np.asarray, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    most = np.sum(highest("Linf", 0.2) - linear_loss(X))
    assert rise(jrb.PGD(5, start="clean"), rounded) == pytest.approx(0, abs=1e-5)
    assert rise(jrb.PGD(5), jrb.bpda(rounded)) == pytest.approx(most, rel=1e-4)
    assert rise(jrb.Square(300), on_host) == pytest.approx(most, rel=0.01)


def test_smoothing_wakes_a_unit_that_is_off():
    def highest_found(smoothing):
        def loss(x):
            return jax.nn.relu(x[:, 0] - 0.6)

        attack = jrb.PGD(5, start="clean", smoothing=smoothing)
        return loss(jrb.perturb(attack, loss, jrb.Linf(0.2), np.full((2, 1), 0.5), key=KEY))[0]

    assert highest_found(None) == 0
    assert highest_found(1.0) == pytest.approx(0.1)


def test_on_a_convolutional_network_it_takes_the_steps_of_a_plain_loop():
    model, x, y = cnn()

    def loss(x):
        return jrb.cross_entropy(model(x), y)

    def step(_, point):
        moved = point + 0.005 * jnp.sign(jax.grad(lambda x: loss(x).sum())(point))
        return jnp.clip(moved, np.maximum(x - 0.02, 0), np.minimum(x + 0.02, 1))

    attack = jrb.PGD(4, step_size=0.25, start="clean")
    search = jax.jit(lambda x: jrb.perturb(attack, loss, jrb.Linf(0.02), x, key=KEY))
    np.testing.assert_allclose(loss(search(x)), loss(jax.lax.fori_loop(0, 4, step, x)), rtol=0.01)
    for platform in ("cuda", "tpu"):
        text = search.trace(x).lower(lowering_platforms=(platform,)).as_text()
        assert "callback" not in text
        assert "optimization_barrier" not in text  # The CPU's rewrites are left out.


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("attack", [jrb.PGD(5, 2), jrb.APGD(5)], ids=["PGD", "APGD"])
def test_sharded_rows_need_no_collective(axis_type, attack):
    def search(x):
        return jrb.perturb(attack, lambda x: jnp.sin(x @ W[0]), jrb.L2(0.1), x, key=KEY)

    expected = jax.jit(search)(X)
    mesh = jax.make_mesh((2,), ("data",), (axis_type,))
    x = jax.device_put(X, NamedSharding(mesh, PartitionSpec("data")))
    with jax.set_mesh(mesh):
        compiled = jax.jit(search).lower(x).compile()
        found = compiled(x)
    for collective in ("all-gather", "all-reduce", "all-to-all", "collective-permute"):
        assert f" {collective}(" not in compiled.as_text()
    assert found.sharding.is_equivalent_to(x.sharding, 2)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_inside_nnx_with_batch_norm_in_training_mode_the_statistics_stay():
    rngs = nnx.Rngs(0)
    net = nnx.Sequential(nnx.BatchNorm(8, rngs=rngs), nnx.Linear(8, 3, rngs=rngs))
    y = np.arange(6) % 3

    @nnx.jit
    @nnx.value_and_grad
    def rise(net):
        def loss(x):
            return jrb.cross_entropy(nnx.clone(net)(x), y)

        return jnp.mean(loss(jrb.perturb(jrb.PGD(5), loss, jrb.Linf(0.1), X, key=KEY)) - loss(X))

    value, gradient = rise(net)
    assert value > 0.1
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))
    assert not net.layers[0].mean[...].any()


def test_inside_equinox_the_weights_get_the_gradient_at_the_worst_point():
    net = eqx.nn.MLP(8, "scalar", 16, 1, key=KEY)

    def worst(net):
        return jrb.perturb(jrb.PGD(5), jax.vmap(net), jrb.Linf(0.1), X, key=KEY)

    through = eqx.filter_jit(eqx.filter_grad(lambda net: jax.vmap(net)(worst(net)).sum()))(net)
    point = eqx.filter_jit(worst)(net)
    at = eqx.filter_grad(lambda net: jax.vmap(net)(point).sum())(net)
    assert eqx.tree_equal(through, at, atol=1e-5)


def test_under_a_trace_a_row_outside_the_bounds_is_nan_and_bfloat16_stays():
    x = jnp.asarray(X, jnp.bfloat16).at[0, 0].set(2)
    found = jax.jit(lambda x: jrb.perturb(jrb.PGD(3), linear_loss, jrb.Linf(0.1), x, key=KEY))(x)
    assert found.dtype == x.dtype
    assert np.isnan(np.float32(found)).all(1).tolist() == [True] + [False] * 5
    assert 0.09 < abs(np.float32(found) - np.float32(x))[1:].max() <= 0.1


BAD = {
    "Leave out the mean": {"loss": lambda x: linear_loss(x).mean()},
    r"one number a row, shape \(6,\): got shape \(6, 8\)": {"loss": lambda x: x},
    "must be a scalar": {"rows": False},
    "does not match x": {"threat": {"a": jrb.Linf(0.1)}, "x": {"b": X}},
    r"x\['ids'\] has dtype int": {"x": {"image": X, "ids": np.arange(6)}},
    "different numbers of rows": {"x": (X, X[:3])},
    r"x\[1\]: x runs from": {"x": (X, X - 1)},
    "nothing to perturb": {"threat": None},
    "threat must be one": {"threat": 0.1},
    "classifier's decisions": {"attack": jrb.RayS()},
    "SigmaZero.*decisions": {"attack": jrb.SigmaZero(), "threat": jrb.L0(2)},
    "Leave loss= out": {"attack": jrb.PGD(loss="margin")},
    "works under L2": {"attack": jrb.DDN()},
    "a grid of attacks": {"attack": jrb.grid(jrb.PGD(), steps=[1, 2])},
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_refused_with_its_cause(message):
    arguments = {"attack": jrb.PGD(), "loss": linear_loss, "threat": jrb.Linf(0.1), "x": X}
    with pytest.raises(jrb.InputError, match=message):
        jrb.perturb(**arguments | BAD[message], key=KEY)


@pytest.mark.parametrize("over", [jax.vmap, lambda fn: lambda grid: jax.lax.map(fn, grid)])
def test_a_grid_gives_each_setting_its_own_result(over):
    def move(attack):
        return abs(jrb.perturb(attack, linear_loss, jrb.Linf(0.04), X, key=KEY) - X).mean()

    attacks = jrb.grid(jrb.PGD(start="clean"), steps=[2, 3], step_size=[0.25, 0.3])
    np.testing.assert_allclose(jax.jit(over(move))(attacks) / 0.04, [0.5, 0.6, 0.75, 0.9], 1e-4)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({}, "needs a setting"),
        ({"steps": 3}, "list of one or more"),
        ({"eps": [0.1]}, "the threat's"),
        ({"stride": [1]}, "no setting"),
        ({"momentum": [None, 0.5]}, "different programs"),
    ],
)
def test_a_grid_that_cannot_be_stacked_is_refused(values, message):
    with pytest.raises(jrb.InputError, match=message):
        jrb.grid(jrb.PGD(), **values)


@pytest.mark.parametrize("samples", [1, 11])
def test_eot_takes_any_arguments_and_gives_any_pytree(samples):
    def draw(low, high, key):
        value = jax.random.uniform(key, (2,), minval=low, maxval=high)
        return {"value": value, "above": value > 2}

    each = [draw(1, 3, jax.random.fold_in(KEY, n)) for n in range(samples)]
    expected = jax.tree.map(lambda *draws: np.mean(draws, axis=0), *each)
    for found in (
        jrb.eot(draw, samples, chunk=4)(1, 3, KEY),
        jrb.eot(draw, samples)(1, high=3, key=KEY),
        jax.jit(lambda samples: jrb.eot(draw, samples)(1, 3, KEY))(samples),
    ):
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5), found, expected)


@pytest.mark.parametrize(
    ("name", "counterpart"),
    [
        ("evaluate", "measure"),
        ("sweep", "grid"),
        ("tune", "grid"),
        ("check_gradient", "gradient_errors"),
        ("minimum_perturbation", "run"),
        ("evaluate_queries", "run"),
    ],
)
def test_an_entry_point_that_needs_the_host_names_its_pure_counterpart(name, counterpart):
    with pytest.raises(jrb.InputError, match=rf"{name} runs on the host.*jrb\.{counterpart}"):
        jax.jit(getattr(jrb, name))(X)
