"""`pyautoattack` on a PyTorch module, or on a JAX model that is dressed as one."""

import itertools
from collections.abc import Sequence
from typing import Any
from unittest import mock

import jax
import numpy as np
import torch
from pyautoattack import AutoAttack
from pyautoattack.state import EvaluationState

import jaxrobust as jrb
from benchmarks import common
from benchmarks.torch_checkpoints import PassCounter, to_torch

BATCH = 100
"""The most rows that `in_torch`'s module takes."""

forward = jax.jit(lambda model, x, key: model.predict_rows(x, jax.random.split(key, len(x))))


@jax.jit
def backward(model: jrb.Model, x: jax.Array, key: jax.Array, cotangent: jax.Array) -> jax.Array:
    return jax.vjp(lambda x: forward(model, x, key), x)[1](cotangent)[0]


def in_torch(model: jrb.Model) -> torch.nn.Module:
    """The JAX model as a module on NCHW batches, with a new draw at every call."""
    seeds = itertools.count()

    def padded(rows: torch.Tensor) -> np.ndarray:
        size = next(size for size in (8, 24, 48, 72, BATCH) if size >= len(rows))
        array = rows.detach().numpy()
        return np.concatenate([array, np.zeros((size - len(rows), *array.shape[1:]), array.dtype)])

    class Call(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, x: torch.Tensor) -> torch.Tensor:
            context.inputs = padded(x.permute(0, 2, 3, 1)), np.array([0, next(seeds)], np.uint32)
            return torch.tensor(np.asarray(forward(model, *context.inputs))[: len(x)])

        @staticmethod
        def backward(context: Any, cotangent: torch.Tensor) -> torch.Tensor:
            gradient = np.asarray(backward(model, *context.inputs, padded(cotangent)))
            return torch.tensor(gradient[: len(cotangent)]).permute(0, 3, 1, 2).contiguous()

    module = torch.nn.Module()
    module.forward = Call.apply
    return module.eval()


def autoattack(
    net: torch.nn.Module,
    threat: jrb.Threat,
    x: np.ndarray,
    y: np.ndarray,
    batch: int = 250,
    attacks: Sequence[str] = (),
) -> common.Result:
    """The standard version, or just some of its attacks, with seed 0."""
    attack = AutoAttack(net, norm=threat.name, eps=float(threat.eps), seed=0, device="cpu")
    attack.attacks_to_run = list(attacks or attack.attacks_to_run)
    images, labels = to_torch(x, y)
    predictions = torch.cat([net(part).argmax(1) for part in images.split(batch)])
    curve = [(len(x), int((predictions == labels).sum()))]
    counter = PassCounter(net)

    def note(state: Any, name: str) -> None:
        curve.append((counter.passes, int(state.robust_flags.sum())))

    with mock.patch.object(EvaluationState, "add_run_attack", note):
        _, seconds = common.timed(
            lambda: attack.run_standard_evaluation(images, labels, batch_size=batch)
        )
    return common.Result(curve, seconds)
