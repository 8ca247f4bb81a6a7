"""One forward pass of a module, recorded for one shape of batch."""

import contextlib
import functools
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import torch
from jaxtyping import Array, PRNGKeyArray, PyTree
from torch._subclasses.fake_tensor import FakeTensor

from jaxrobust.errors import InputError
from jaxrobust.importers.pytorch import surrogates
from jaxrobust.importers.pytorch.classifier import Classifier
from jaxrobust.importers.pytorch.fallback import Fallback, as_untranslatable, draws_without_key
from jaxrobust.importers.pytorch.generators import Generators
from jaxrobust.importers.pytorch.lines import UntranslatableError, line_of_definition
from jaxrobust.importers.pytorch.loops import rolled
from jaxrobust.importers.pytorch.recorder import Recorder
from jaxrobust.importers.pytorch.steps import HostStep, Rows
from jaxrobust.importers.pytorch.tensors import is_inexact, leaves, torch_dtype

_MOST_COMPILED = 6000
"""The most operations that are compiled, with the body of a loop counted once."""


class Recording:
    """Records when it is made, and leaves the module as it was.

    Attributes:
        apply: `apply(weights, x, context, key)` replays it in JAX.
        host_steps: Why each of its steps on the host is there.
        draws_on_host: Whether any of those draws.

    Raises:
        UntranslatableError: If most of the module would have to run on the host.
    """

    def __init__(self, classifier: Classifier, x: Any, context: PyTree, stochastic: bool) -> None:
        with classifier.for_inference(stochastic) as contents:
            if any(map(torch.nn.parameter.is_lazy, contents.loose)):
                line = line_of_definition(classifier.module)
                raise UntranslatableError("a lazy layer has not been initialised", line)
            recorder = Recorder(contents.weights)
            fallback = Fallback(recorder, contents, stochastic)
            with (
                contents.preserved(),
                Generators(contents).seeded(0),
                surrogates.watched(call=fallback.attempt),
                torch.enable_grad(),
                _without_onednn(),
                _without_fake_tensors_log(),
            ):
                fallback.guard_layers()
                try:
                    self._record(recorder, classifier, fallback, x, context)
                except InputError:
                    raise
                except Exception as error:  # As in `Fallback.attempt`.
                    raise as_untranslatable(error) from error.__cause__
        steps = self._graph.all_steps()
        if self._graph.size > _MOST_COMPILED:
            reason = f"it is too large to compile, with {self._graph.size:,} operations"
            raise UntranslatableError(reason, line_of_definition(classifier.module))
        draw = next((step for step in steps if step.draws), None)
        if draw and not stochastic:
            raise draws_without_key(draw.line)
        hosts = [host for step in steps for host in leaves(HostStep, step.args)]
        if stochastic and not (draw or hosts) and classifier.modes().switches_dropout_off:
            raise InputError(
                "The module is declared stochastic, but it is in training mode, and its eval() "
                "turns its only randomness off. Call eval() on it, and then train() on each "
                "Dropout layer that is part of the defence."
            )
        self.host_steps = list(dict.fromkeys(host.reason for host in hosts))
        self.draws_on_host = any(host.rows is Rows.SEEDED for host in hosts)
        self._weights = recorder.weights
        self.apply = jax.jit(self._replay)

    def __repr__(self) -> str:
        """The same for two recordings that compute the same."""
        return f"Recording({self._graph}, {self._weights})"

    def _record(
        self,
        recorder: Recorder,
        classifier: Classifier,
        fallback: Fallback,
        x: Any,
        context: PyTree,
    ) -> None:
        point = recorder.blank(x.shape, torch_dtype(x.dtype))
        self._input = recorder.memory.read(recorder.slot(point))
        with recorder.paused():  # The input needs a history, which a leaf has not.
            point = point.requires_grad_(is_inexact(point)).clone()
        recorder.hold(point, self._input)
        recorder.memory.live.add(self._input)
        tensors = jax.tree.map(lambda a: recorder.blank(a.shape, torch_dtype(a.dtype)), context)
        self._context = [recorder.memory.read(recorder.slot(t)) for t in jax.tree.leaves(tensors)]
        module = classifier.module
        if not isinstance(module, torch.nn.Module):
            module = functools.partial(fallback.attempt, module)
        with recorder.active():
            output = recorder.operand(classifier(point, tensors, module))
            recorder.derivatives.record_backwards(output, recorder)
        self._graph = rolled(recorder.memory.steps, output)

    def _replay(
        self, weights: Mapping[str, Array], x: Array, context: PyTree, key: PRNGKeyArray | None
    ) -> Array:
        given = {value: weights[name] for value, name in self._weights.items()}
        given |= zip(self._context, jax.tree.leaves(context), strict=True)
        return self._graph.run(given | {self._input: x}, key)[0]


def _without_onednn() -> contextlib.AbstractContextManager[None]:
    """An LSTM would otherwise be one opaque operation. `None` leaves a flag alone."""
    return torch.backends.mkldnn.flags(False, None, None, None)


@contextlib.contextmanager
def _without_fake_tensors_log() -> Iterator[None]:
    """PyTorch logs a traceback for each error that it then raises, and that is handled here."""
    logger = logging.getLogger(FakeTensor.__module__)
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = was_disabled
