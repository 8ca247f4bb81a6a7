"""A module as a model: translated where that is possible, and kept up to date."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from jaxtyping import Array, PyTree

from jaxrobust.arrays import as_array
from jaxrobust.errors import InputError
from jaxrobust.importers.pytorch.classifier import Classifier
from jaxrobust.importers.pytorch.host import HostModule
from jaxrobust.importers.pytorch.lines import UntranslatableError
from jaxrobust.importers.pytorch.recording import Recording
from jaxrobust.importers.pytorch.tensors import Spec, jax_dtype
from jaxrobust.importers.pytorch.weights import Weights
from jaxrobust.models.calls import context_and_key
from jaxrobust.models.model import Model, Output, Translation


@dataclass(eq=False)
class Wrapped:
    """What `from_torch` was given, and the latest translation of it.

    Attributes:
        insists: Whether to raise, where a part would otherwise run on the host.
    """

    classifier: Classifier
    output: Output
    stochastic: bool
    insists: bool
    weights: Weights = field(default_factory=Weights)
    _latest: "TranslatedModule | None" = None
    _on_host: dict[str, Model] = field(default_factory=dict)

    def on_host(self, reason: str) -> Model:
        """The model that calls the module itself."""
        if reason not in self._on_host:
            function = HostModule(self.classifier, reason, self.stochastic)
            self._on_host[reason] = self.model(function, on_host=True)
        return self._on_host[reason]

    def reason_to_stay(self) -> str:
        """Why the module is better run as it is, if that can be told without recording it."""
        if self.insists:
            return ""
        if self.classifier.device.type != "cpu" and jax.default_backend() == "cpu":
            return "JAX has only the CPU. Pass compile=True to translate it all the same"
        return ""

    def translated(self, *, on_device: bool) -> Model:
        """The model with the module's present weights.

        The module is recorded again. It keeps its function unless it now computes something else,
        as it may after a layer or a setting was replaced.
        """
        with self.classifier.for_inference(self.stochastic) as contents:
            weights = self.weights.read(contents.weights, on_device=on_device)
        if self._latest is None or not self._latest.still_holds():
            self._latest = TranslatedModule(self)
        return self.model(self._latest, weights)

    def model(self, *arguments: Any, on_host: bool = False) -> Model:
        """A model of a function and any weights, with the options that `from_torch` was given."""
        return Model(*arguments, stochastic=self.stochastic, output=self.output, on_host=on_host)


class Signature(NamedTuple):
    """The shapes and dtypes of a batch and its context, for which a recording holds."""

    structure: Any
    specs: tuple[Spec, ...]

    @classmethod
    def of(cls, x: Any, context: PyTree) -> "Signature":
        """One row of context may stand for the batch's."""
        arrays, structure = jax.tree.flatten(context)
        others = [Spec((x.shape[0], *a.shape[1:]), _spec(a).dtype) for a in arrays]
        return cls(structure, (_spec(x), *others))

    def inputs(self) -> tuple[Spec, PyTree]:
        """The batch and its context, without values."""
        return self.specs[0], self.structure.unflatten(self.specs[1:])


class TranslatedModule(Translation):
    """The function of a translated model. It records the module for each new shape of batch."""

    def __init__(self, wrapped: Wrapped) -> None:
        self._wrapped, self.__name__ = wrapped, wrapped.classifier.name
        self._recordings: dict[Signature, Recording] = {}
        self._obstacles: dict[Signature, str] = {}

    def __repr__(self) -> str:
        return f"TranslatedModule({self.__name__})"

    def __call__(self, weights: Mapping[str, Array], x: Array, *rest: Any) -> Array:
        """Predict for a batch."""
        x = jnp.asarray(as_array(x, "x"))
        context, key = context_and_key(rest, self._wrapped.stochastic)
        context = jax.tree.map(lambda leaf: jnp.asarray(as_array(leaf, "context")), context)
        if isinstance(found := self._translate(weights, x, context), Model):
            return found.given(context).raw(x, key)
        return found.apply(weights, x, context, key)

    def current(self, model: Model, x: Any) -> Model:
        """See `Model.current`. Weights that the caller has traced or replaced stay."""
        context = model.context
        weights = self._wrapped.weights
        if weights.gave(model.weights):
            if reason := self._wrapped.reason_to_stay():
                return self._wrapped.on_host(reason).given(context).current(x)
            model = self._wrapped.translated(on_device=True)
        elif weights.differ(model.weights):  # It is a JAX model now, and the module has no say.
            return self._wrapped.model(self.__call__, model.weights)
        found = None if x is None else model.function.value._translate(model.weights, x, context)
        return found if isinstance(found, Model) else model

    def original(self) -> Model:
        """The model that calls the module itself."""
        return self._wrapped.on_host("it is the reference for its translation")

    def faster(self, model: Model, x: Any) -> Model | None:
        """The module itself, if it is large, or if a step on the host takes a call for each row."""
        wrapped = self._wrapped
        if wrapped.insists or not wrapped.weights.gave(model.weights):
            return None
        if any(recording.draws_on_host for recording in self._recordings.values()):
            return wrapped.on_host("it draws in code that cannot be translated")
        direct = wrapped.on_host("that is faster, and its gradient needs no rewriting")
        has_one_processor = jax.default_backend() == "cpu" or jax.device_count() == 1
        is_large = direct.function.value.footprint(_spec(x), model.context).is_large
        return direct if has_one_processor and is_large else None

    @property
    def note(self) -> str:
        """What became of the module, on the shapes of batch that it has met."""
        if self._obstacles:
            return self._wrapped.on_host(next(iter(self._obstacles.values()))).note
        if not self._recordings:
            return (
                "The PyTorch module will be translated into JAX, if it can be, when first called."
            )
        reasons = dict.fromkeys(r for each in self._recordings.values() for r in each.host_steps)
        translated = "The PyTorch module was translated into JAX"
        translated += " with its weights dequantised" * self._wrapped.classifier.is_quantised
        if reasons:
            steps = "one step that runs" if len(reasons) == 1 else f"{len(reasons)} steps that run"
            translated += f", except for {steps} on the host, because {'; '.join(reasons)}"
        return f"{translated}. {self._wrapped.classifier.modes().note}".strip()

    def still_holds(self) -> bool:
        """Whether the module gives the steps, or meets the obstacle, that it did before."""
        before: dict[Signature, Any] = self._obstacles | self._recordings
        if (signature := next(iter(before), None)) is None:
            return True
        try:
            now = Recording(self._wrapped.classifier, *signature.inputs(), self._wrapped.stochastic)
        except UntranslatableError as error:
            return str(error) == before[signature]
        return repr(now) == repr(before[signature])

    def _translate(self, weights: Mapping[str, Any], x: Any, context: PyTree) -> Recording | Model:
        """The recording for such a batch or, if there can be none, the model on the host."""
        signature, wrapped = Signature.of(x, context), self._wrapped
        if signature not in self._recordings and signature not in self._obstacles:
            try:
                recording = Recording(wrapped.classifier, *signature.inputs(), wrapped.stochastic)
                key = jax.eval_shape(jax.random.key, 0) if wrapped.stochastic else None
                recording.apply.eval_shape(jax.tree.map(_spec, weights), *signature.inputs(), key)
            except UntranslatableError as error:
                self._give_up(signature, context, str(error))
            else:
                if wrapped.insists and recording.host_steps:
                    raise _refusal(recording.host_steps[0])
                if recording.host_steps:  # Such a step may change the module's state.
                    self.original().function.value.meet(signature.specs[0], context)
                self._recordings[signature] = recording
        return self._recordings.get(signature) or wrapped.on_host(self._obstacles[signature])

    def _give_up(self, signature: Signature, context: PyTree, reason: str) -> None:
        # If it fails on real tensors too, as with a wrong layout, this raises its own error.
        self._wrapped.on_host(reason).function.value.meet(signature.specs[0], context)
        if self._wrapped.insists:
            raise _refusal(reason)
        self._obstacles[signature] = reason


def _spec(x: Any) -> Spec:
    dtype = jax_dtype(x.dtype) if isinstance(x, torch.Tensor) else x.dtype
    return Spec(tuple(x.shape), jax.dtypes.canonicalize_dtype(dtype))


def _refusal(reason: str) -> InputError:
    return InputError(
        f"The module cannot be translated into JAX, because {reason}. "
        "With compile=None, what cannot be translated runs on the host."
    )
