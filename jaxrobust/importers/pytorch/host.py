"""PyTorch code, run as it is, on its own device and with its own autograd."""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jaxtyping import Array, PyTree

from jaxrobust.arrays import AnyArray
from jaxrobust.importers.pytorch import surrogates
from jaxrobust.importers.pytorch.autograd import differentiable_in_eval, gradients
from jaxrobust.importers.pytorch.classifier import Classifier
from jaxrobust.importers.pytorch.contents import Contents
from jaxrobust.importers.pytorch.footprint import Footprint, recomputed
from jaxrobust.importers.pytorch.generators import Generators
from jaxrobust.importers.pytorch.modes import Modes, for_inference
from jaxrobust.importers.pytorch.state import State, require_no_memory
from jaxrobust.importers.pytorch.tensors import beside, is_inexact, to_device
from jaxrobust.models.bridge import Arrays, Batch, BatchFunction, Pullback, row_signature
from jaxrobust.transforms.bpda import declared_bpda


class TorchRun:
    """A function of tensors as the `Run` that a `Bridge` takes.

    Args:
        function: Takes tensors, and gives a list of them.
        contents: Gives all that it reaches. It runs on their device, in evaluation mode.
        live: For each input, whether its gradient is wanted.
        modules: Those of the whole model, if it is only a part of it.
        device: Where it runs if it has no weights.
    """

    def __init__(
        self,
        function: Callable[..., Sequence[torch.Tensor]],
        contents: Callable[[], Contents],
        live: Sequence[bool],
        modules: Sequence[torch.nn.Module] = (),
        device: torch.device | None = None,
    ) -> None:
        self._function = function
        self._contents = contents
        self._live = live
        self._modules = modules
        self._device = device or torch.device("cpu")
        self._needs_autograd = False

    def __call__(self, inputs: Arrays, seed: int | None, keep: bool) -> tuple[Arrays, Pullback]:
        """The outputs, and a pullback that holds their autograd graph if `keep` is true."""
        contents = self._contents()
        modules = self._modules or contents.modules
        autograd = keep or self._needs_autograd
        with for_inference(modules):
            try:
                points, outputs = self._forward(contents, inputs, seed, autograd)
            except RuntimeError as error:
                if autograd or "require grad" not in str(error):
                    raise
                self._needs_autograd = True  # It takes a gradient, and expects autograd to be on.
                points, outputs = self._forward(contents, inputs, seed, True)

        def pullback(cotangents: Arrays) -> list[AnyArray | None]:
            with for_inference(modules), Generators(contents).seeded(seed):
                found = _pulled_back(points, outputs, cotangents, contents)
            return [None if each is None else beside(each, inputs[0]) for each in found]

        return [beside(output, inputs[0]) for output in outputs], pullback

    def _forward(
        self, contents: Contents, inputs: Arrays, seed: int | None, autograd: bool
    ) -> tuple[list[torch.Tensor], Sequence[torch.Tensor]]:
        points = [to_device(array, contents.device or self._device) for array in inputs]
        with torch.set_grad_enabled(autograd), Generators(contents).seeded(seed):
            for point in itertools.compress(points, self._live):
                point.requires_grad_(autograd and is_inexact(point))
            given = [point.clone() for point in points]  # The code may change them in place.
            with contents.differentiable(), differentiable_in_eval(contents):
                return points, self._function(*given)


def _pulled_back(
    points: Sequence[torch.Tensor],
    outputs: Sequence[torch.Tensor],
    cotangents: Arrays,
    contents: Contents,
) -> list[torch.Tensor | None]:
    pairs = [(y, c) for y, c in zip(outputs, cotangents, strict=True) if y.requires_grad]
    wanted = [point for point in points if point.requires_grad]
    if not (pairs and wanted):
        return [None] * len(points)
    # JAX's cotangent of a complex number is the conjugate of PyTorch's.
    pulls = [to_device(c, y.device).to(y.dtype, copy=True).conj() for y, c in pairs]
    found = iter(gradients([y for y, _ in pairs], wanted, pulls, contents))
    each = [next(found) if point.requires_grad else None for point in points]
    return [None if gradient is None else gradient.conj() for gradient in each]


class HostModule(BatchFunction):
    """The function of a model that is the module itself.

    Args:
        classifier: The module.
        reason: Why it is not translated, as a clause.
        stochastic: Whether it is random.
    """

    draws_in_batches = True

    def __init__(self, classifier: Classifier, reason: str, stochastic: bool) -> None:
        super().__init__(classifier.name, reason, stochastic)
        self._classifier = classifier
        self._contents = Contents(classifier.module)
        self._runs: dict[Any, TorchRun] = {}
        self._footprints: dict[Hashable, Footprint] = {}
        self._declares_surrogates = False

    @property
    def note(self) -> str:
        """Where and why it runs as it is, and what is done with its modes."""
        where = f"The PyTorch module runs as it is, on {self._classifier.device}"
        return f"{where}, because {self._note}. {self._classifier.modes().note}".strip()

    def meet(self, x: Any, context: PyTree) -> jax.ShapeDtypeStruct:
        """Also see what the module holds now, and refuse modes that cannot be right."""
        self._contents = Contents(self._classifier.module)
        Modes(self._contents.modules).require_inference(self.stochastic)
        return super().meet(x, context)

    def first_call(self, x: np.ndarray, context: PyTree) -> Any:
        """Also measure its memory, and refuse it if it remembers its calls."""
        module = self._classifier.module
        footprint = Footprint(len(x))
        with self._classifier.for_inference(self.stochastic):
            before = State(module)
            with footprint.counting():
                outputs = super().first_call(x, context)
            varied = np.random.default_rng(0).random(x.shape).astype(x.dtype)
            require_no_memory(
                module, before, lambda: np.array(self.run((varied, context), 0, False)[0])
            )
        self._footprints[row_signature(x, context)] = footprint
        return outputs

    def footprint(self, x: Any, context: PyTree) -> Footprint:
        """What it computes for rows like these."""
        self.meet(x, context)
        return self._footprints[row_signature(x, context)]

    def batch(self, x: Any, context: PyTree) -> Batch:
        """As many rows as suit its device."""
        return self.footprint(x, context).batch(self._classifier.device)

    def inputs(self, x: Array, context: PyTree) -> tuple[Any, ...]:
        """With a flag for each row, if the module declares surrogates."""
        if not self._declares_surrogates:
            return x, context
        # This is zero until the gradient check replaces each declared stage with its surrogate.
        return x, context, declared_bpda(jnp.zeros(len(x)), jnp.ones(len(x)))

    def run(
        self, inputs: tuple[Any, ...], seed: int | None, keep: bool
    ) -> tuple[AnyArray, Callable[[np.ndarray], Any]]:
        """Call the module, and keep its autograd graph if asked."""
        x, context, *replaced = inputs
        arrays, structure = jax.tree.flatten(context)
        footprint = self._footprints.get(row_signature(x, context))
        if structure not in self._runs:
            self._runs[structure] = TorchRun(
                lambda x, *tensors: [self._classifier(x, jax.tree.unflatten(structure, tensors))],
                lambda: self._contents,
                [True] + [False] * len(arrays),
            )
        with (
            surrogates.watched(replace=bool(np.any(replaced))) as watch,
            recomputed(footprint.repeated) if keep and footprint else contextlib.nullcontext(),
        ):
            (output,), pullback = self._runs[structure]([x, *arrays], seed, keep)
        self._declares_surrogates |= watch.stages > 0
        return output, lambda cotangent: pullback([cotangent])[0]
