import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jaxrobust as jrb
from tests.models import KEY, affine, compilations, linear, linear_params

X = np.random.default_rng(0).random((8, 6), np.float32)


class NnxNet(nnx.Module):
    def __init__(self, rngs):
        self.first, self.norm = nnx.Linear(6, 16, rngs=rngs), nnx.BatchNorm(16, rngs=rngs)
        self.drop, self.last = nnx.Dropout(0.5, rngs=rngs), nnx.Linear(16, 3, rngs=rngs)

    def __call__(self, x):
        return self.last(self.drop(nnx.relu(self.norm(self.first(x)))))


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x, train=True, deterministic=False):
        x = linen.BatchNorm(use_running_average=not train)(linen.Dense(16)(x))
        return linen.Dense(3)(linen.Dropout(0.5, deterministic=deterministic)(linen.relu(x)))


class EquinoxNet(eqx.Module):
    layers: tuple

    def __init__(self, key):
        norm = eqx.nn.BatchNorm(16, "batch", mode="batch")
        first, last = eqx.nn.Linear(6, 16, key=key), eqx.nn.Linear(16, 3, key=key)
        self.layers = first, norm, eqx.nn.Dropout(0.5), last

    def __call__(self, x, state, *, key=None):
        first, norm, drop, last = self.layers
        x, state = norm(first(x), state)
        return last(drop(jax.nn.relu(x), key=key)), state


def nnx_model(seed, **options):
    net = NnxNet(nnx.Rngs(seed))
    net(X)
    model = jrb.from_nnx(net, **options)
    assert not net.norm.use_running_average, "the user's module must stay as it was"
    net.eval()
    return model, net(X)


def linen_model(seed, **options):
    variables = LinenNet().init(jax.random.key(seed), X)
    return jrb.from_linen(LinenNet(), variables, **options), LinenNet().apply(
        variables, X, False, True
    )


def equinox_model(seed, **options):
    net, state = eqx.nn.make_with_state(EquinoxNet)(jax.random.key(seed))
    _, state = jax.vmap(lambda x: net(x, state, key=KEY), out_axes=(0, None), axis_name="batch")(X)
    expected = jax.vmap(lambda x: eqx.nn.inference_mode(net)(x, state)[0])(X)
    return jrb.from_equinox(net, state, **options), expected


FRAMEWORKS = pytest.mark.parametrize("build", [nnx_model, linen_model, equinox_model])


@FRAMEWORKS
def test_a_module_in_training_mode_is_wrapped_for_inference(build):
    model, expected = build(0)
    np.testing.assert_allclose(jax.jit(lambda m: m(X))(model), expected, atol=1e-6)
    result = jrb.run(jrb.PGD(10), model, jrb.Linf(1.0), X, expected.argmax(1), key=KEY)
    assert (result.loss > jrb.cross_entropy(expected, expected.argmax(1))).all()


@FRAMEWORKS
def test_new_weights_have_the_same_structure_and_so_compile_nothing(build):
    assert jax.tree.structure(build(0)[0]) == jax.tree.structure(build(1)[0])


@FRAMEWORKS
def test_dropout_follows_the_key_while_batch_norm_stays_frozen(build):
    model, _ = build(0, stochastic=True)
    first, other = (model(X, jax.random.key(seed)) for seed in (1, 2))
    np.testing.assert_array_equal(model(X, jax.random.key(1)), first)
    assert not np.allclose(first, other)
    mates_changed = model(np.concatenate([X[:1], 0 * X[1:]]), jax.random.key(1))
    np.testing.assert_allclose(mates_changed[0], first[0], atol=1e-6)
    with pytest.raises(jrb.InputError, match="stochastic"):
        model(X)


def test_missing_state_and_training_flags_are_named():
    variables = LinenNet().init(KEY, X)
    with pytest.raises(jrb.InputError, match="BatchNorm"):
        jrb.from_linen(LinenNet(), variables, train=True)(X)
    with pytest.raises(jrb.InputError, match="Dropout"):
        jrb.from_linen(LinenNet(), variables, deterministic=False)(X)
    with pytest.raises(jrb.InputError, match="batch_stats"):
        jrb.from_linen(LinenNet(), {"params": variables["params"]})(X)
    with pytest.raises(jrb.InputError, match="state"):
        jrb.from_equinox(eqx.nn.make_with_state(EquinoxNet)(KEY)[0])


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_one_score_a_row_becomes_two_logits(shape):
    score = X[:, 0] - 0.5
    logits = jrb.from_function(lambda x: score.reshape(shape), output="binary_logit")(X)
    chance = jax.nn.sigmoid(score).reshape(shape)
    from_chance = jrb.from_function(lambda x: chance, output="probabilities")(X)
    for found in (logits, from_chance):
        np.testing.assert_allclose(found[:, 1] - found[:, 0], score, atol=1e-6)


@pytest.mark.parametrize("in_place", [False, True])
def test_weights_that_a_function_closes_over_are_never_stale(in_place):
    _, x, y = linear()
    holder = {"params": linear_params()}
    model = jrb.from_function(lambda x: affine(holder["params"], x))
    assert jrb.run(jrb.FGSM(), model, jrb.Linf(0.0), x, y, key=KEY).clean_correct.all()
    if in_place:
        for part in holder["params"]:
            part *= -1
    else:
        holder["params"] = tuple(-jnp.asarray(part) for part in holder["params"])
    assert not jrb.run(jrb.FGSM(), model, jrb.Linf(0.0), x, y, key=KEY).clean_correct.any()


class Settings:
    sign = 1.0


def test_settings_that_a_function_closes_over_are_never_stale(monkeypatch):
    plain, x, y = linear()
    flips = 0

    def apply(x):
        return (-1) ** flips * Settings.sign * plain(x)

    def right():
        model = jrb.from_function(apply)
        return bool(jrb.run(jrb.FGSM(), model, jrb.Linf(0.0), x, y, key=KEY).clean_correct.all())

    assert right()
    with compilations() as seen:
        assert right()
    assert not seen
    flips = 1
    assert not right()
    monkeypatch.setattr(Settings, "sign", -1.0)
    assert right()


def test_a_new_pytree_class_elsewhere_does_not_compile_a_model_again():
    plain, x, y = linear()
    weight = 0.5

    def apply(x):
        return plain(jax.nn.relu(x))

    class Unrelated:
        pass

    model = jrb.from_function(apply)
    jrb.run(jrb.FGSM(), model, jrb.Linf(0.1), x, y, key=KEY)
    jax.tree_util.register_pytree_node(Unrelated, lambda _: ((), weight), lambda *_: Unrelated())
    with compilations() as seen:
        jrb.run(jrb.FGSM(), model, jrb.Linf(0.1), x, y, key=KEY)
    assert not seen


def test_randomness_that_would_be_frozen_or_switched_off_is_refused():
    class Noisy(nnx.Module):
        def __init__(self):
            self.rngs = nnx.Rngs(0)

        def __call__(self, x, train):
            return x + jax.random.normal(self.rngs())

    with pytest.raises(jrb.InputError, match="stochastic=True"):
        jrb.from_nnx(Noisy())(X)
    with pytest.raises(jrb.InputError, match="train=True or train=False"):
        jrb.from_nnx(Noisy(), stochastic=True)


class Recurrent(nnx.Module):
    def __init__(self, noisy=False):
        self.rnn = nnx.RNN(nnx.LSTMCell(2, 3, rngs=nnx.Rngs(0)))
        self.noisy = noisy

    def __call__(self, x):
        carry = None
        if self.noisy:
            carry = (jax.random.normal(self.rnn.rngs(), (len(x), 3)),) * 2
        return self.rnn(x.reshape(len(x), 3, 2), initial_carry=carry)[:, -1]


def test_a_key_that_never_reaches_the_output_is_not_randomness():
    model, expected = jrb.from_nnx(Recurrent()), Recurrent()(X)
    np.testing.assert_allclose(model(X), expected, atol=1e-6)
    result = jrb.run(jrb.FGSM(), model, jrb.Linf(0.1), X, expected.argmax(1), key=KEY)
    assert (result.loss > jrb.cross_entropy(expected, expected.argmax(1))).all()
    assert not jrb.find_obstacles(model, X)
    with pytest.raises(jrb.InputError, match="stochastic=True"):
        jrb.from_nnx(Recurrent(noisy=True))(X)
