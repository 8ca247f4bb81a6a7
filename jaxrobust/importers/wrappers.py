"""Adapters for PyTorch, ART and Foolbox. Each takes inputs in the wrapped object's own layout."""

from typing import Any

import numpy as np

from jaxrobust.errors import InputError
from jaxrobust.models.host import from_numpy
from jaxrobust.models.model import Model, Output, from_function


def from_torch(
    module: Any,
    *,
    output: Output = "logits",
    stochastic: bool = False,
    compile: bool | None = None,
    mean: Any = None,
    std: Any = None,
) -> Model:
    """Wrap a PyTorch module, or any function of a tensor.

    The module is translated into a pure JAX model, which keeps `detach`, `no_grad`, the backward
    pass of a custom `autograd.Function`, and gradients that are taken within the forward pass.
    Later changes to it are seen.

    A module in training mode is switched by its own `eval()`, and switched back afterwards. A layer
    in training mode under a parent in evaluation mode, as for MC dropout, stays so.

    Its scores are the tensor that it returns, or an attribute or key named `logits`, or else the
    first item of a tuple.

    A `context` follows `x`: a dict as keyword arguments, a tuple as positional ones, and one array
    as the second argument. A Hugging Face model of tokens gets `x` as its `inputs_embeds`.

    Args:
        module: It may be on any device.
        output: As in `from_function`.
        stochastic: Whether it is random at inference. Its draws then come from the key.
        compile: `None` translates what it can, and runs the rest as it is. The model's `note`
            says which, and why. `True` raises an error that names what cannot be translated.
            `False` runs the whole module as it is, on its own device, as `None` does too if that
            is a card and JAX has only the CPU.
        mean: Subtracted from the input: one number, or one for each channel on axis 1. The threat
            applies before that, so `eps` stays in the units of your data.
        std: Divides the input, after `mean`.
    """
    from jaxrobust.importers.pytorch.classifier import Classifier
    from jaxrobust.importers.pytorch.translation import Wrapped

    if compile is not None and not isinstance(compile, bool):
        raise InputError(f"compile must be None, True or False: got {compile!r}.")
    wrapped = Wrapped(Classifier(module, mean, std), output, stochastic, insists=bool(compile))
    if compile is False:
        return wrapped.on_host("it was wrapped with compile=False")
    return wrapped.translated(on_device=False)  # JAX must not start before `use_cpu_cores`.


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
