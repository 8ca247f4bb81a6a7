"""PyTorch code, called on the host with its own autograd."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jaxtyping import Array, PyTree

from jaxrobust.importers.pytorch import surrogates
from jaxrobust.importers.pytorch.classifier import Classifier
from jaxrobust.importers.pytorch.contents import Contents
from jaxrobust.importers.pytorch.generators import Generators
from jaxrobust.importers.pytorch.modes import for_inference
from jaxrobust.importers.pytorch.tensors import is_inexact, to_numpy, to_torch
from jaxrobust.models.bridge import Arrays, BatchFunction, Pullback
from jaxrobust.transforms.bpda import declared_bpda


class TorchRun:
    """A function of tensors as the `Run` that a `Bridge` takes.

    Args:
        function: Takes tensors, and gives a list of them.
        owner: What holds its weights. It runs on their device, in evaluation mode.
        live: For each input, whether its gradient is wanted.
        modules: Those of the whole model, if `owner` is only a part of it.
    """

    def __init__(
        self,
        function: Callable[..., Sequence[torch.Tensor]],
        owner: Any,
        live: Sequence[bool],
        modules: Sequence[torch.nn.Module] = (),
    ) -> None:
        self._function, self._owner, self._live = function, owner, live
        self._modules = modules
        self._needs_autograd = False

    def __call__(self, inputs: Arrays, seed: int | None, keep: bool) -> tuple[Arrays, Pullback]:
        """The outputs, and a pullback that holds their autograd graph if `keep` is true."""
        contents = Contents(self._owner)
        modules = self._modules or contents.modules
        with for_inference(modules):
            try:
                points, outputs = self._forward(
                    contents, inputs, seed, keep or self._needs_autograd
                )
            except RuntimeError as error:
                if keep or self._needs_autograd or "require grad" not in str(error):
                    raise
                self._needs_autograd = True  # It takes a gradient, and expects autograd to be on.
                points, outputs = self._forward(contents, inputs, seed, True)

        def pullback(cotangents: Arrays) -> list[np.ndarray | None]:
            with for_inference(modules), Generators(contents).seeded(seed):
                return _gradients(points, outputs, cotangents)

        return list(map(to_numpy, outputs)), pullback

    def _forward(
        self, contents: Contents, inputs: Arrays, seed: int | None, autograd: bool
    ) -> tuple[list[torch.Tensor], Sequence[torch.Tensor]]:
        device = next((weight.device for weight in contents.weights.values()), "cpu")
        points = [to_torch(array).to(device) for array in inputs]
        with torch.set_grad_enabled(autograd), Generators(contents).seeded(seed):
            for point in itertools.compress(points, self._live):
                point.requires_grad_(autograd and is_inexact(point))
            given = [point.clone() for point in points]  # A leaf refuses to be changed in place.
            with contents.differentiable():
                return points, self._function(*given)


def _gradients(
    points: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], cotangents: Arrays
) -> list[np.ndarray | None]:
    pairs = [(y, c) for y, c in zip(outputs, cotangents, strict=True) if y.requires_grad]
    wanted = [point for point in points if point.requires_grad]
    if not (pairs and wanted):
        return [None] * len(points)
    # JAX's cotangent of a complex number is the conjugate of PyTorch's.
    pulls = [to_torch(c).to(y).conj() for y, c in pairs]
    found = iter(torch.autograd.grad([y for y, _ in pairs], wanted, pulls, allow_unused=True))
    gradients = [next(found) if point.requires_grad else None for point in points]
    return [None if gradient is None else to_numpy(gradient.conj()) for gradient in gradients]


class HostModule(BatchFunction):
    """The function of a model that calls a whole module on the host."""

    def __init__(self, classifier: Classifier, note: str, stochastic: bool) -> None:
        super().__init__(classifier.name, note, stochastic)
        self._classifier = classifier
        self._runs: dict[Any, TorchRun] = {}
        self._declares_surrogates = False

    @property
    def note(self) -> str:
        """Why it is on the host, and what is done with its modes."""
        return f"{super().note} {self._classifier.modes().note}".strip()

    def meet(self, x: Any, context: PyTree) -> jax.ShapeDtypeStruct:
        """Refuse modes that cannot be right here, since an error in a callback loses its type."""
        self._classifier.modes().require_inference(self.stochastic)
        return super().meet(x, context)

    def inputs(self, x: Array, context: PyTree) -> tuple[Any, ...]:
        """With a flag for each row, if the module declares surrogates."""
        if not self._declares_surrogates:
            return x, context
        # This is zero until the gradient check replaces each declared stage with its surrogate.
        return x, context, declared_bpda(jnp.zeros(len(x)), jnp.ones(len(x)))

    def run(
        self, inputs: tuple[Any, ...], seed: int | None, keep: bool
    ) -> tuple[np.ndarray, Callable[[np.ndarray], Any]]:
        """Call the module, and keep its autograd graph if asked."""
        x, context, *replaced = inputs
        arrays, structure = jax.tree.flatten(context)
        if structure not in self._runs:
            self._runs[structure] = TorchRun(
                lambda x, *tensors: [self._classifier(x, jax.tree.unflatten(structure, tensors))],
                self._classifier.module,
                [True] + [False] * len(arrays),
            )
        with surrogates.watched(replace=bool(np.any(replaced))) as watch:
            (output,), pullback = self._runs[structure]([x, *arrays], seed, keep)
        self._declares_surrogates |= watch.stages > 0
        return output, lambda cotangent: pullback([cotangent])[0]
