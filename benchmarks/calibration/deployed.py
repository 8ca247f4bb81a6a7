"""Sound two-class models as deployed: with ties, in half precision, and in PyTorch's modes.

Each one's decision is monotone in a linear score, rounding and all. So a row is robust just if the
model, called directly, is right at the corner of the threat that moves that score furthest.
"""

import copy
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import torch
from torch import nn

import jaxrobust as jrb
from benchmarks.calibration.cases import Case

ROWS, FEATURES, EPS = 100, 32, 0.03


class Deployed(NamedTuple):
    """A wrapped model, and the logits that it gives in use, by a call that is not the library's."""

    model: jrb.Model
    logits: Callable[[np.ndarray], Any]


def _rounded(params: tuple[Any, Any], x: Any) -> Any:
    weights, step = params
    score = jnp.round((x - 0.5) @ weights / step) * step
    return jnp.stack([-score, score], axis=1)


def with_ties(weights: np.ndarray, step: float) -> Deployed:
    """Rounded logits tie over a whole region, as an int8 network's do."""
    params = weights, np.float32(step)
    return Deployed(jrb.from_function(_rounded, params), partial(_rounded, params))


def _narrow(weights: Any, x: Any) -> Any:
    centred = (x - 0.5).astype(weights.dtype)
    score = jnp.dot(centred, weights, preferred_element_type=jnp.float32).astype(weights.dtype)
    return jnp.stack([-score, score], axis=1)


def half_in_jax(weights: np.ndarray, dtype: str) -> Deployed:
    narrow = jnp.asarray(weights, dtype)
    return Deployed(jrb.from_function(_narrow, narrow), partial(_narrow, narrow))


def _head(weights: np.ndarray) -> nn.Linear:
    head = nn.Linear(FEATURES, 2)
    head.weight.data = torch.tensor(np.stack([-weights, weights]))
    head.bias.data = -0.5 * head.weight.data.sum(1)
    return head


def _called(module: nn.Module, x: np.ndarray) -> np.ndarray:
    dtype = next(module.parameters()).dtype
    return module(torch.tensor(x, dtype=dtype)).detach().float().numpy()


def half_in_torch(weights: np.ndarray, dtype: str) -> Deployed:
    module = _head(weights).to(getattr(torch, dtype)).eval()
    return Deployed(jrb.from_torch(module), partial(_called, module))


def left_in_training(weights: np.ndarray) -> Deployed:
    """The whole module is in training mode, as a new one is, and is used after `eval()`."""
    module = nn.Sequential(nn.Dropout(), _head(weights), nn.BatchNorm1d(2))
    return Deployed(jrb.from_torch(module), partial(_called, copy.deepcopy(module).eval()))


class Folded(nn.Module):
    """Its own `train` moves the bias, as a module does that folds its layers for inference."""

    def __init__(self, weights: np.ndarray) -> None:
        super().__init__()
        self.head = _head(weights)
        self.train()

    def train(self, mode: bool = True) -> "Folded":
        self.offset = 0.5 if mode else 0.0
        return super().train(mode)

    def forward(self, x: Any) -> Any:
        return self.head(x) + self.offset * torch.tensor([1.0, -1.0])


def with_its_own_train(weights: np.ndarray) -> Deployed:
    return Deployed(jrb.from_torch(Folded(weights)), partial(_called, _head(weights)))


class MonteCarlo(nn.Module):
    """Its dropout removes an offset on nearly every draw, and in evaluation mode on none."""

    def __init__(self, weights: np.ndarray) -> None:
        super().__init__()
        self.head = _head(weights)
        self.dropout = nn.Dropout(0.95)

    def forward(self, x: Any) -> Any:
        offset = self.dropout(torch.ones_like(x[:, :1])).clamp(max=1)
        return self.head(x) + offset * torch.tensor([0.5, -0.5])


def with_mc_dropout(weights: np.ndarray) -> Deployed:
    """One layer is in training mode, under a parent that is not. Most draws decide."""
    module = MonteCarlo(weights).eval()
    module.dropout.train()
    return Deployed(jrb.from_torch(module, stochastic=True), partial(_called, _head(weights)))


FORMS: dict[str, Callable[[np.ndarray], Deployed]] = {
    "logits in steps of 1/16": partial(with_ties, step=1 / 16),
    "logits in steps of 1/2": partial(with_ties, step=1 / 2),
    "bfloat16 in JAX": partial(half_in_jax, dtype="bfloat16"),
    "float16 in JAX": partial(half_in_jax, dtype="float16"),
    "bfloat16 in PyTorch": partial(half_in_torch, dtype="bfloat16"),
    "float16 in PyTorch": partial(half_in_torch, dtype="float16"),
    "left in training mode": left_in_training,
    "its own train()": with_its_own_train,
    "MC dropout": with_mc_dropout,
}


def make_case(name: str, seed: int) -> Case:
    rng = np.random.default_rng(seed)
    weights = (rng.normal(size=FEATURES) * 6 / FEATURES**0.5).astype(np.float32)
    x = rng.uniform(0.1, 0.9, (ROWS, FEATURES)).astype(np.float32)
    model, logits = FORMS[name](weights)
    y = np.asarray(logits(x)).argmax(1)
    corners = x + np.float32(EPS) * np.sign(weights) * np.float32(1 - 2 * y)[:, None]
    robust = int(np.sum(np.asarray(logits(corners)).argmax(1) == y))
    return Case(f"{name}; seed {seed}", False, model, jrb.Linf(EPS), x, y, {}, robust)


def cases() -> Iterator[Case]:
    seeds = itertools.count(20_000)
    return (make_case(name, next(seeds)) for name in FORMS for _ in range(3))
