"""The demo: a sound evaluation, beside one whose gradient is hidden by rounding."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray

from jaxrobust.api.evaluate import evaluate
from jaxrobust.api.run import run
from jaxrobust.attacks.pgd import PGD
from jaxrobust.errors import InputError
from jaxrobust.models.model import from_function
from jaxrobust.objectives.losses import cross_entropy
from jaxrobust.threats.linf import Linf
from jaxrobust.transforms.repairs import find_obstacles, repair

Layers = list[tuple[Array, Array]]

_TEST_ROWS = 360


def _load_digits() -> tuple[np.ndarray, np.ndarray]:
    """scikit-learn's 8x8 digits (Alpaydin and Kaynak 1998), shuffled, in [0, 1]."""
    try:
        from sklearn import datasets
    except ImportError as error:
        raise InputError(
            'The demo needs scikit-learn. In the checkout, run: pip install ".[demo]"'
        ) from error
    x, y = datasets.load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(x))
    return x[order].astype(np.float32) / 16, y[order]


def network(layers: Layers, x: Array) -> Array:
    """A small ReLU network."""
    for weight, bias in layers[:-1]:
        x = jax.nn.relu(x @ weight + bias)
    return x @ layers[-1][0] + layers[-1][1]


def _train(x: np.ndarray, y: np.ndarray, key: PRNGKeyArray) -> Layers:
    """Fit the network with full-batch Adam."""
    shapes = list(itertools.pairwise((x.shape[1], 64, 10)))
    layers = [
        (jax.nn.initializers.he_normal()(part, shape), jnp.zeros(shape[1]))
        for part, shape in zip(jax.random.split(key, len(shapes)), shapes, strict=True)
    ]
    optimiser = optax.adamw(1e-2, weight_decay=0.1)

    def step(_: int, carry: tuple[Layers, optax.OptState]) -> tuple[Layers, optax.OptState]:
        layers, state = carry
        gradient = jax.grad(lambda w: cross_entropy(network(w, jnp.asarray(x)), y).mean())(layers)
        updates, state = optimiser.update(gradient, state, layers)
        return optax.apply_updates(layers, updates), state

    return jax.lax.fori_loop(0, 300, step, (layers, optimiser.init(layers)))[0]


def trained() -> tuple[Layers, np.ndarray, np.ndarray]:
    """Weights for `network`, and 360 unseen digits of 64 pixels, with their labels."""
    x, y = _load_digits()
    return _train(x[_TEST_ROWS:], y[_TEST_ROWS:], jax.random.key(0)), x[:_TEST_ROWS], y[:_TEST_ROWS]


def trained_in_torch() -> tuple[Any, Any, Any]:
    """The same network as a PyTorch module, with the digits and labels as tensors."""
    import torch

    layers, x, y = trained()
    module = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    for weight, array in zip(module.parameters(), itertools.chain(*layers), strict=True):
        weight.data = torch.tensor(np.array(array.T))
    return module, torch.tensor(x), torch.tensor(y)


def _round_pixels(x: Array) -> Array:
    """The "defence": keep 9 grey levels."""
    return jnp.round(x * 8) / 8


def run_demo() -> None:
    """Train, evaluate with and without the rounding, and print both reports."""
    (layers, x, y), threat, key = trained(), Linf(0.1), jax.random.key(0)

    print("1. A small network on scikit-learn's digits\n")
    print(evaluate(from_function(network, layers), threat, x, y, key=key))

    print("\n\n2. The same network behind a step that rounds its input, with adapt=False\n")
    rounded = from_function(lambda w, x: network(w, _round_pixels(x)), layers)
    masked = evaluate(rounded, threat, x, y, key=key, adapt=False)
    print(masked)

    flips = run(PGD(), repair(rounded, x), threat, x, y, key=key).success.sum()
    print(
        f"\nThe step to blame, from jrb.find_obstacles(model, x):\n"
        f"  {find_obstacles(rounded, x)[0]}\n"
        "jrb.repair(model, x) gives that step a useful gradient, and plain PGD then flips "
        f"{flips} rows.\nWithout adapt=False, evaluate makes the repair itself."
    )
