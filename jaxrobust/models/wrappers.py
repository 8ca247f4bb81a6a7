"""Adapters for PyTorch, ART and Foolbox. Each takes inputs in the wrapped object's own layout."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxrobust.errors import InputError
from jaxrobust.models.host import from_numpy
from jaxrobust.models.model import Model, Output, from_function


def from_torch(module: Any, *, output: Output = "logits") -> Model:
    """Wrap a PyTorch module, or any differentiable function of a tensor.

    The module runs on its own device and in evaluation mode, and gets its mode back after each
    call. It is not copied, so later changes to its weights are seen.
    """
    import torch

    if not callable(module):
        raise InputError(f"from_torch needs a torch.nn.Module: got a {type(module).__name__}.")

    def tensor(x: np.ndarray) -> Any:
        weight = next(iter(module.parameters()), None) if hasattr(module, "parameters") else None
        return torch.from_numpy(x) if weight is None else torch.from_numpy(x).to(weight)

    def forward(x: Any) -> Any:
        with _evaluation_mode(module):
            outputs = module(x)
        if not isinstance(outputs, torch.Tensor):
            raise InputError(
                f"The module returned a {type(outputs).__name__}, not one tensor. "
                "Wrap it in a module that picks out the logits."
            )
        return outputs.float() if outputs.dtype == torch.bfloat16 else outputs

    def predict(x: np.ndarray) -> Any:
        with torch.no_grad():
            return forward(tensor(x))

    def vjp(x: np.ndarray, cotangent: np.ndarray) -> Any:
        with torch.enable_grad():
            point = tensor(x).requires_grad_()
            outputs = forward(point * 1)  # A leaf would refuse a first layer that works in place.
            gradient = None
            if outputs.requires_grad:
                pull = torch.from_numpy(cotangent).to(outputs)
                (gradient,) = torch.autograd.grad(outputs, point, pull, allow_unused=True)
        return np.zeros_like(x) if gradient is None else gradient.double()

    return from_numpy(predict, vjp=vjp, output=output)


def from_art(classifier: Any, *, output: Output = "logits") -> Model:
    """Wrap a classifier from the Adversarial Robustness Toolbox, with its preprocessing.

    The gradient is the classifier's own `loss_gradient`, which ART's attacks use too. Its loss must
    be cross-entropy. See `from_numpy` for what other losses then cost.
    """
    if not (hasattr(classifier, "predict") and hasattr(classifier, "nb_classes")):
        raise InputError(f"from_art needs an ART classifier: got a {type(classifier).__name__}.")

    def predict(x: np.ndarray) -> np.ndarray:
        return classifier.predict(x)

    def loss_gradient(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        one_hot = np.arange(classifier.nb_classes) == np.asarray(y)[:, None]
        return classifier.loss_gradient(x, one_hot.astype(np.float32))

    gradient = loss_gradient if hasattr(classifier, "loss_gradient") else None
    return from_numpy(predict, loss_gradient=gradient, output=output)


def from_foolbox(model: Any, *, output: Output = "logits") -> Model:
    """Wrap a Foolbox model, with its preprocessing. Give its bounds to the threat yourself."""
    import foolbox

    if isinstance(model, foolbox.JAXModel):
        return from_function(model, output=output)
    if isinstance(model, foolbox.PyTorchModel):
        return from_torch(lambda x: model(x.to(model.device)), output=output)
    if isinstance(model, foolbox.NumPyModel):
        return from_numpy(model, output=output)
    raise InputError(
        "from_foolbox needs a PyTorchModel, JAXModel or NumPyModel: "
        f"got a {type(model).__name__}. Wrap any other with jrb.from_numpy."
    )


@contextlib.contextmanager
def _evaluation_mode(module: Any) -> Iterator[None]:
    training = [layer for layer in getattr(module, "modules", list)() if layer.training]
    for layer in training:
        layer.training = False
    try:
        yield
    finally:
        for layer in training:
            layer.training = True
