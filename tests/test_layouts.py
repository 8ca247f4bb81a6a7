"""A model that fails on the shape of a batch is refused, with advice that works."""

import re

import jax
import numpy as np
import pytest

import jaxrobust as jrb
from tests.models import KEY, peer

RNG = np.random.default_rng(0)
X = RNG.random((6, 1, 4, 5), np.float32)
W = RNG.normal(size=(1, 4, 5, 3)).astype(np.float32)
Y = np.tensordot(X - 0.5, W, 3).argmax(1)
WRAPPERS = [jrb.from_function, jrb.from_numpy]


def strict(shape):
    """A linear model that only takes rows of one shape."""

    def logits(x):
        if x.shape[1:] != shape:
            raise ValueError("wrong shape")
        return (x.reshape(len(x), -1) - 0.5) @ W.reshape(-1, 3)

    return logits


def one_row(x):
    return (x.reshape(1, -1) - 0.5) @ W.reshape(-1, 3)


def classifies_every_row(model, x=X, y=Y):
    return jrb.audit(model, jrb.Linf(0.1), x, y, x).examples.clean_correct.all()


def advice(pattern, model, x=X):
    with pytest.raises(jrb.InputError, match="The model fails on") as refusal:
        jrb.evaluate(model, jrb.Linf(0.1), x, Y, key=KEY)
    return re.search(pattern, str(refusal.value))[1]


def rearranged(model, x):
    return eval(advice(r"pass (.*?)\. Its own error", model, x), {"np": np, "x": x})


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize(
    ("given", "taken"),
    [
        ((4, 5, 1), (1, 4, 5)),
        ((1, 4, 5), (4, 5, 1)),
        ((4, 5), (20,)),
        ((4, 5), (1, 4, 5)),
        ((4, 5), (4, 5, 1)),
    ],
)
def test_rows_in_another_layout(wrap, given, taken):
    model = wrap(strict(taken))
    assert classifies_every_row(model, rearranged(model, X.reshape(-1, *given)))


@pytest.mark.parametrize("compile", [None, False])
def test_channels_last_for_a_pytorch_module(compile):
    torch = peer("torch")
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 4, (4, 5)), torch.nn.Flatten()).eval()
    x = RNG.random((6, 3, 4, 5), np.float32)
    model = jrb.from_torch(module, compile=compile)
    y = module(torch.tensor(x)).argmax(1)
    assert classifies_every_row(model, rearranged(model, np.moveaxis(x, 1, -1)), y)


def test_a_jax_function_that_is_fixed_at_one_row():
    code = advice(r"row by row: (.*?) in JAX", jrb.from_function(one_row))
    assert classifies_every_row(jrb.from_function(eval(code, {"jax": jax, "fn": one_row})))


def test_a_numpy_function_that_is_fixed_at_one_row():
    code = advice(r"JAX, (.*?) in PyTorch", jrb.from_numpy(one_row))
    code = code.replace("torch.cat", "np.concatenate")
    assert classifies_every_row(jrb.from_numpy(eval(code, {"np": np, "fn": one_row})))


def test_a_pytorch_function_that_is_fixed_at_one_row():
    torch = peer("torch")
    weights = torch.tensor(W).view(-1, 3)

    def fn(x):
        return (x.view(1, -1) - 0.5) @ weights

    code = advice(r"JAX, (.*?) in PyTorch", jrb.from_torch(fn))
    assert classifies_every_row(jrb.from_torch(eval(code, {"torch": torch, "fn": fn})))


def test_a_function_of_one_example():
    def fn(image):
        return jax.numpy.einsum("chw,chwk->k", image - 0.5, W)

    code = advice(r"of a batch: (.*?) in JAX", jrb.from_function(fn))
    assert classifies_every_row(jrb.from_function(eval(code, {"jax": jax, "fn": fn})))


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_any_other_failure_keeps_the_models_own_error(wrap):
    with pytest.raises(jrb.InputError, match=r"any number of rows.*wrong shape") as refusal:
        classifies_every_row(wrap(strict((7,))))
    assert str(refusal.value.__cause__) == "wrong shape"
