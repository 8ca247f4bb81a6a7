"""Sending to the host only the part of a model that cannot be recorded.

Each layer is first tried under the recorder. If that fails, and the layer is a small part of the
model, it becomes one step on the host. If it is large but ends by calling the network, as in
`return self.net(jpeg(x))`, then only what comes before that call does.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from jaxrobust.errors import InputError
from jaxrobust.importers.pytorch.autograd import differentiable_in_eval, gradients
from jaxrobust.importers.pytorch.contents import Contents
from jaxrobust.importers.pytorch.derivatives import HostResults
from jaxrobust.importers.pytorch.generators import Generators
from jaxrobust.importers.pytorch.graph import Step, Value
from jaxrobust.importers.pytorch.lines import (
    Line,
    TooLongError,
    UntranslatableError,
    line_of_definition,
    line_of_error,
)
from jaxrobust.importers.pytorch.recorder import MOST_STEPS, Recorder
from jaxrobust.importers.pytorch.state import restored
from jaxrobust.importers.pytorch.steps import HostStep, Rows
from jaxrobust.importers.pytorch.tensors import is_inexact, spec_of

Function = Callable[..., Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_TRIALS = 4
"""How often a step is run on random inputs, to learn whether its results keep their shapes."""


class Fallback:
    """Calls the parts of a model under a recorder."""

    def __init__(self, recorder: Recorder, contents: Contents, stochastic: bool) -> None:
        self._recorder, self._contents, self._stochastic = recorder, contents, stochastic
        self._generators = Generators(contents)
        self._beyond_help: UntranslatableError | None = None

    def guard_layers(self) -> None:
        """Put each module's `forward` behind `attempt`, until `Contents.preserved` undoes it."""
        for module in self._contents.modules:
            parallel = isinstance(module, torch.nn.DataParallel)
            vars(module)["forward"] = self._guarded(module.module if parallel else module.forward)

    def attempt(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Record a call or, failing that, add a step that makes it on the host."""
        if self._recorder.is_paused:
            return function(*args, **kwargs)
        with self._recorder.paused():
            states, position = self._generators.states(), self._generators.position()
            tensors = _tensors((args, kwargs))
        operands = list(map(self._recorder.operand, tensors))
        spent = self._recorder.spent
        try:
            results = function(*args, **kwargs)
            with self._recorder.paused():
                if self._generators.position() != position:
                    reason = "it seeds a generator, or draws from NumPy or Python"
                    raise UntranslatableError(reason, line_of_definition(function))
            return results
        except InputError:
            raise
        except Exception as error:  # Code that meets a tensor with no data may raise anything.
            failure = as_untranslatable(error)
        own_steps = self._recorder.spent - spent
        is_within_loop = isinstance(failure, TooLongError) and 2 * own_steps < MOST_STEPS
        if failure is self._beyond_help or is_within_loop:
            raise failure
        self._recorder.forgotten += own_steps
        with self._recorder.paused():
            if self._generators.position() != position and not self._stochastic:
                self._beyond_help = draws_without_key(line_of_definition(function))
                raise self._beyond_help
            self._generators.restore(states)
        call = _Call(function, (args, kwargs), operands)
        if not self._is_large(function):
            return self._on_host(call, failure)
        self._beyond_help = failure
        with self._recorder.paused(), restored(function):
            network = self._last_network(call)
        if network is None:
            raise failure
        before = dataclasses.replace(call, function=functools.partial(_up_to, network, function))
        args, kwargs = self._on_host(before, failure)
        return network(*args, **kwargs)

    def _guarded(self, forward: Function) -> Function:
        @functools.wraps(forward, updated=())
        def guarded(*args: Any, **kwargs: Any) -> Any:
            return self.attempt(forward, *args, **kwargs)

        return guarded

    def _is_large(self, part: Any) -> bool:
        """Whether it holds most of the weights, so that a translation would gain little."""
        with self._recorder.paused():
            return 2 * Contents(part).size > self._contents.size

    def _on_host(self, call: "_Call", failure: UntranslatableError) -> Any:
        """Add the step, and give its results as tensors with no data."""
        recorder, autograd = self._recorder, torch.is_grad_enabled()
        owner = getattr(call.function, "__self__", call.function)
        with recorder.paused():
            with restored(call.function):
                # `x.numpy()` works only without autograd, and then nothing has a derivative.
                trial = self._trial(call, autograd) or (autograd and self._trial(call, False))
                rows = self._rows(call) if trial else Rows.APART
            if not trial:
                raise failure
            example, differentiable = trial
            inputs = _tensors(call.arguments)
            outputs = _tensors(example)
            live = [differentiable and value in recorder.memory.live for value in call.operands]
            whole = self._contents.modules, self._contents.device
            host = HostStep(
                call.flat(),
                owner,
                *whole,
                inputs,
                live,
                str(failure),
                call.identity,
                rows,
            )
            args, specs = (host, *call.operands), list(map(spec_of, outputs))
            step = Step("host", host.rule, args, specs, failure.line)
            values = recorder.memory.add(step, live=any(live))
        blanks = [recorder.blank(o.shape, o.dtype, v) for o, v in zip(outputs, values, strict=True)]
        return _with_tensors(
            example, HostResults.apply(blanks, *inputs) if differentiable else blanks
        )

    def _trial(self, call: "_Call", autograd: bool) -> tuple[Any, bool] | None:
        """Real results, and whether they have a derivative.

        It gives none unless the call works, leaves its inputs alone, and has results of one form.
        """
        forms = []
        for seed in range(_TRIALS):
            with torch.set_grad_enabled(autograd), self._generators.seeded(seed):
                leaves = self._random_inputs(call, autograd, whole=seed % 2)
                inputs = [leaf.clone() for leaf in leaves]
                versions = [tensor._version for tensor in inputs]
                try:
                    with self._contents.differentiable(), differentiable_in_eval(self._contents):
                        results = call(inputs)
                except Exception:  # The caller reports why the recording failed.
                    return None
            if versions != [tensor._version for tensor in inputs]:
                return None
            forms.append(_form(results))
        steady = forms[0] is not None and forms.count(forms[0]) == _TRIALS
        return (results, self._has_derivative(results, leaves)) if steady else None

    def _rows(self, call: "_Call") -> Rows:
        """See whether it draws, and gives two batches together what it gives them apart."""
        with torch.no_grad(), self._generators.seeded(0):
            parts = [self._random_inputs(call, False) for _ in range(2)]
            position = self._generators.position()
            try:
                apart = zip(*(_tensors(call(part)) for part in parts), strict=True)
                if self._generators.position() != position:
                    return Rows.SEEDED
                together = _tensors(call(list(map(torch.cat, zip(*parts, strict=True)))))
                torch.testing.assert_close(together, list(map(torch.cat, apart)))
            except Exception:  # As in `_trial`.
                return Rows.APART
        return Rows.JOINED

    def _has_derivative(self, results: Any, leaves: Sequence[torch.Tensor]) -> bool:
        outputs = [output for output in _tensors(results) if output.requires_grad]
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        if not (outputs and wanted):
            return False
        found = gradients(outputs, wanted, list(map(torch.ones_like, outputs)), self._contents)
        return any(gradient is not None for gradient in found)

    def _last_network(self, call: "_Call") -> torch.nn.Module | None:
        """The large module whose result the call returns untouched, if it calls that once."""
        owner = getattr(call.function, "__self__", call.function)
        inner = [module for module in Contents(owner).modules if module is not owner]
        seen: dict[torch.nn.Module, list[Any]] = {}

        def note(module: torch.nn.Module, _: Any, results: Any) -> None:
            versions = [tensor._version for tensor in _tensors(results)]
            seen.setdefault(module, []).append((results, versions))

        with contextlib.ExitStack() as stack, torch.no_grad(), self._generators.seeded(0):
            for module in filter(self._is_large, inner):
                stack.enter_context(module.register_forward_hook(note))
            try:
                results = call(self._random_inputs(call, False))
            except Exception:  # As in `_trial`.
                return None
        versions = [tensor._version for tensor in _tensors(results)]
        once = ((module, calls[0]) for module, calls in reversed(seen.items()) if len(calls) == 1)
        return next((m for m, (last, then) in once if last is results and then == versions), None)

    def _random_inputs(self, call: "_Call", autograd: bool, whole: int = 1) -> list[torch.Tensor]:
        """Integers and booleans are all `whole`: a length that decides a shape then shows."""
        device = Contents(call.function).device or self._contents.device
        drawn = [
            torch.rand(t.shape, device=device).to(t.dtype)
            if is_inexact(t)
            else torch.full(t.shape, whole, dtype=t.dtype, device=device)
            for t in _tensors(call.arguments)
        ]
        return [t.requires_grad_(autograd and is_inexact(t)) for t in drawn]


@dataclasses.dataclass(frozen=True)
class _Call:
    """A call that could not be recorded, with the values of its tensors as it began."""

    function: Function
    arguments: Arguments
    operands: Sequence[Value]

    def __call__(self, tensors: Sequence[torch.Tensor]) -> Any:
        args, kwargs = _with_tensors(self.arguments, tensors)
        return self.function(*args, **kwargs)

    @property
    def identity(self) -> str:
        modules = list(map(id, Contents(self.function).modules))
        return f"{self.function!r} {modules} {_with_tensors(self.arguments, self.operands)}"

    def flat(self) -> Callable[..., list[torch.Tensor]]:
        return lambda *tensors: _tensors(self(tensors))


def draws_without_key(line: Line) -> UntranslatableError:
    """The obstacle that a random module meets unless it is declared so."""
    return UntranslatableError("it draws random numbers, which needs stochastic=True", line)


class _Reached(Exception):
    """Ends a forward pass where it calls the network, and carries that call's arguments."""


def _up_to(network: torch.nn.Module, function: Function, /, *args: Any, **kwargs: Any) -> Arguments:
    def stop(_: torch.nn.Module, args: Any, kwargs: Any) -> None:
        raise _Reached(args, kwargs)

    with network.register_forward_pre_hook(stop, prepend=True, with_kwargs=True):
        try:
            function(*args, **kwargs)
        except _Reached as reached:
            return reached.args[0], reached.args[1]
    raise InputError(
        f"The module called its {type(network).__name__} when it was translated, but not on these "
        "inputs. Pass compile=False to from_torch."
    )


def as_untranslatable(error: Exception) -> UntranslatableError:
    """An error that was raised under the recorder, as the obstacle that it is."""
    if isinstance(error, UntranslatableError):
        return error
    summary, _, _ = str(error).strip().partition("\n")
    reason = f"it fails on tensors that hold no data ({type(error).__name__}: {summary})"
    failure = UntranslatableError(reason, line_of_error(error))
    failure.__cause__ = error
    return failure


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _with_tensors(tree: Any, tensors: Sequence[Any]) -> Any:
    given = iter(tensors)
    return pytree.tree_map_only(torch.Tensor, lambda _: next(given), tree)


def _form(results: Any) -> Any:
    """Their structure, shapes and dtypes, unless they hold anything but real tensors."""
    leaves, structure = pytree.tree_flatten(results)
    if not all(leaf is None or type(leaf) is torch.Tensor for leaf in leaves):
        return None
    return structure, [leaf is None or (leaf.shape, leaf.dtype) for leaf in leaves]
