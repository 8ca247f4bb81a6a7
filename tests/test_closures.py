"""What a function closes over is part of the model, as it is at each call."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxrobust as jrb
from jaxrobust.models.model import require_model
from tests.models import (
    KEY,
    affine,
    boundary_distance,
    compilations,
    linear,
    linear_params,
    peer,
    splitting_eps,
)

MODEL, X, Y = linear()
W, B = linear_params()
THREAT = jrb.Linf(splitting_eps(boundary_distance(MODEL, X, Y, "Linf")))
QUICK = {"key": KEY, "preset": "quick", "checks": False}


def structure(fn):
    """What compiled programs are looked up by."""
    return jax.tree.structure(require_model(jrb.from_function(fn), x=X))


def survivors(model):
    result = jrb.run(jrb.APGD(targets=3), model, THREAT, X, Y, key=KEY)
    return int((result.clean_correct & ~result.success).sum())


def exact_survivors(w, b):
    model = jrb.from_function(affine, (w, b))
    right = affine((w, b), X).argmax(1) == Y
    return int((right & (boundary_distance(model, X, Y, "Linf") > THREAT.eps)).sum())


OTHER = W + np.random.default_rng(1).normal(size=W.shape).astype(np.float32) * W.std() / 2


def plain(state):
    return lambda x: x @ state["w"] + B


def in_a_jit(state):
    return jax.jit(plain(state))


def in_a_scan(state):
    def body(x, _):
        return x, x @ state["w"] + B

    return lambda x: jax.lax.scan(body, x, length=1)[1][0]


def tiled_to_the_batch(state):
    return lambda x: jnp.einsum("ni,nij->nj", x, np.tile(state["w"], (len(x), 1, 1))) + B


@pytest.mark.parametrize("hold", [plain, in_a_jit, in_a_scan, tiled_to_the_batch])
def test_changed_weights_are_attacked_wherever_they_are_held(hold):
    state = {"words": [f"word {n}" for n in range(60_000)], "w": W}
    function = hold(state)
    assert exact_survivors(W, B) != exact_survivors(OTHER, B)
    for state["w"] in (W, OTHER):
        assert survivors(jrb.from_function(function)) == exact_survivors(state["w"], B)


def test_evaluate_counts_on_the_weights_as_they_are_now():
    state = {"words": [f"word {n}" for n in range(60_000)], "w": W}
    for state["w"] in (W, OTHER):
        report = jrb.evaluate(jrb.from_function(plain(state)), THREAT, X, Y, **QUICK)
        assert report.counts.n_survivors == exact_survivors(state["w"], B)


def test_a_jitted_function_that_disagrees_with_itself_is_refused_until_the_cache_is_cleared():
    state = {"w": W}
    function = in_a_jit(state)
    function(X)
    state["w"] = OTHER
    with pytest.raises(jrb.InputError, match=r"disagrees with itself.*jax.clear_caches"):
        jrb.evaluate(jrb.from_function(function), THREAT, X, Y, **QUICK)
    function.clear_cache()
    report = jrb.evaluate(jrb.from_function(function), THREAT, X, Y, **QUICK)
    assert report.counts.n_survivors == exact_survivors(OTHER, B)


def test_a_measurement_of_weights_that_the_callers_jit_kept_is_refused():
    state = {"w": W}
    model = jrb.from_function(plain(state))
    measure = jax.jit(lambda model: jrb.measure(model, THREAT, X, Y, **QUICK))
    assert measure(model).report().counts.n_survivors == exact_survivors(W, B)
    state["w"] = OTHER
    for given in (None, model):
        with pytest.raises(jrb.InputError, match="not the one that was measured"):
            measure(model).report(given)


def test_a_keras_model_is_attacked_with_its_latest_weights(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    keras = peer("keras")
    net = keras.Sequential([keras.Input(X.shape[1:]), keras.layers.Dense(2)])
    for w in (W, OTHER):
        net.set_weights([w, B])
        report = jrb.evaluate(jrb.from_function(net), THREAT, X, Y, **QUICK)
        assert report.counts.n_survivors == exact_survivors(w, B)


def test_new_weights_in_a_new_closure_compile_nothing():
    survivors(jrb.from_function(plain({"w": W})))
    expected = exact_survivors(OTHER, B)
    with compilations() as seen:
        assert survivors(jrb.from_function(plain({"w": OTHER}))) == expected
    assert not seen


def test_weights_that_were_equal_are_still_told_apart():
    def closure(first, second):
        return jrb.from_function(lambda x: x @ (2 * jnp.asarray(first)) - x @ second + B)

    assert survivors(closure(W.copy(), W.copy())) == exact_survivors(W, B)
    assert survivors(closure((W + OTHER) / 2, W)) == exact_survivors(OTHER, B)


def test_a_whole_number_in_a_dict_is_never_stale():
    config = {"shift": 0}
    model = jrb.from_function(lambda x: jnp.roll(MODEL(x), config["shift"], 1))
    assert jrb.run(jrb.FGSM(), model, jrb.Linf(0.0), X, Y, key=KEY).clean_correct.all()
    config["shift"] = 1
    assert not jrb.run(jrb.FGSM(), model, jrb.Linf(0.0), X, Y, key=KEY).clean_correct.any()


def test_nor_is_one_that_a_goal_reads():
    config = {"limit": 100}
    goal = jrb.Goal(jrb.margin, lambda z, y: jrb.margin(z, y) > config["limit"])
    for config["limit"], correct in ((100, 32), (-100, 0)):
        result = jrb.run(jrb.FGSM(), MODEL, jrb.Linf(0.0), X, Y, key=KEY, goal=goal)
        assert result.clean_correct.sum() == correct


def test_a_setting_that_only_a_custom_derivative_reads_is_seen():
    config = {"slope": 1.0}
    rounded = jax.custom_vjp(lambda x: jnp.round(x))
    rounded.defvjp(lambda x: (jnp.round(x), None), lambda _, pull: (config["slope"] * pull,))

    def function(x):
        return rounded(x)

    before = structure(function)
    assert structure(function) == before
    config["slope"] = -1.0
    assert structure(function) != before


def test_a_setting_that_a_callback_is_given_is_seen():
    config = {"decimals": 1}

    def function(x):
        return jax.pure_callback(functools.partial(np.round, **config), x, x)

    before = structure(function)
    assert structure(function) == before
    config["decimals"] = 2
    assert structure(function) != before


def test_the_mode_of_a_module_is_seen():
    layer = nnx.Dropout(0.5, deterministic=False)

    def function(x):
        return layer(x, rngs=jax.random.key(0))

    training = structure(function)
    layer.eval()
    assert structure(function) != training


def test_counters_logs_and_a_model_on_the_host_compile_nothing_again():
    state = {"calls": 0, "shapes": []}
    on_host = jrb.from_numpy(np.tanh, vjp=lambda x, pull: pull / np.cosh(x) ** 2)

    def function(x):
        state["calls"] += 1
        state["shapes"].append(x.shape)
        return jax.nn.relu(on_host(x))

    assert structure(function) == structure(function)
