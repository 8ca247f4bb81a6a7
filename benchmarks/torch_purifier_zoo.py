"""SOAP in ordinary PyTorch on NCHW batches, with no hints. Its radii share one batch."""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

import jaxrobust as jrb
from benchmarks.purifier_zoo import BLOCKS, CHECKPOINT, MEAN, STD, STEP_SIZE, STEPS
from benchmarks.torch_checkpoints import Network, standardise


def classifier(net: Network, x: Tensor) -> Tensor:
    x = net.batch_norm("bn1", net.conv("conv1", standardise(x, MEAN, STD), 1, 1)).relu()
    for name, stride in BLOCKS:
        skip = x
        if stride == 2:
            skip = net.batch_norm(f"{name}.shortcut.1", net.conv(f"{name}.shortcut.0", x, 2))
        x = net.batch_norm(f"{name}.bn1", net.conv(f"{name}.conv1", x, stride, 1)).relu()
        x = (net.batch_norm(f"{name}.bn2", net.conv(f"{name}.conv2", x, 1, 1)) + skip).relu()
    return net.dense("linear", x.mean((2, 3)))


def inconsistency(net: Network, x: Tensor) -> Tensor:
    view = functional.interpolate(x.flip(3)[:, :, 2:30, 2:30], 32)
    return (classifier(net, x) - classifier(net, view)).square().mean(1)


def soap(radii: tuple[float, ...], net: Network, x: Tensor) -> Tensor:
    copies = x.repeat(len(radii), 1, 1, 1)
    radius = x.new_tensor(radii).repeat_interleave(len(x)).view(-1, 1, 1, 1)
    delta = torch.zeros_like(copies)
    for _ in range(STEPS):
        with torch.enable_grad():
            delta.requires_grad_()
            (gradient,) = torch.autograd.grad(inconsistency(net, copies + delta).sum(), delta)
        delta = (delta - STEP_SIZE * gradient.sign()).clamp(-radius, radius)
        delta = ((copies + delta).clamp(0, 1) - copies).detach()
    results = copies + delta
    if len(radii) > 1:
        best = inconsistency(net, results).view(len(radii), -1).argmin(0)
        results = results.view(-1, *x.shape)[best, torch.arange(len(x))]
    return classifier(net, results)


def torch_soap(radii: tuple[float, ...], data: Path) -> jrb.Model:
    return jrb.from_torch(Network(partial(soap, radii), CHECKPOINT.weights(data)))
