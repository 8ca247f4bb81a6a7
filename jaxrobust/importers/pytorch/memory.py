"""Which value each tensor holds, as views are taken and written through.

A write to a view becomes a new value for each tensor that it is a view of. Any other view of the
same storage is taken again when it is next read.
"""

import dataclasses
import enum
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jaxtyping import Array

from jaxrobust.importers.pytorch.graph import Call, Step, Value
from jaxrobust.importers.pytorch.lines import Line, UntranslatableError, current_line
from jaxrobust.importers.pytorch.tensors import Spec, jax_dtype, spec_of, to_numpy
from jaxrobust.transforms.bpda import stand_in


class Origin(enum.IntEnum):
    """What a tensor depends on. Only one that depends on the input, or a draw, holds no data."""

    NOTHING = 0
    WEIGHTS = 1
    INPUT = 2


@dataclass(eq=False)
class Storage:
    """What a tensor shares with its views. One from `outside` was there before the recording."""

    origin: Origin
    outside: bool = False
    writes: int = 0


@dataclass(eq=False)
class Slot:
    """What is known of one tensor.

    Attributes:
        value: What it held after `valid_at` writes to its storage. A constant gets one when read.
        born_at: How many writes there had been when it was made.
        parent: What it is a view of, as result `index` of the step `view`.
        detached_at: The line that cut it off from autograd, if one did.
        is_resolved: Whether PyTorch made it below autograd, to apply a lazy conjugation or sign.
    """

    tensor: torch.Tensor
    storage: Storage
    value: Value | None = None
    valid_at: int = 0
    born_at: int = 0
    parent: "Slot | None" = None
    view: Step | None = None
    index: int = 0
    detached_at: Line | None = None
    is_resolved: bool = False

    def history(self) -> Any:
        """The autograd node that the tensor comes from, if any."""
        # Asking a view whose storage has been written to would make autograd take it again.
        stale = self.born_at != self.storage.writes and self.tensor._is_view()
        return (self.tensor._base if stale else self.tensor).grad_fn


class Memory:
    """The steps so far, and a slot for each tensor.

    Attributes:
        live: The values that a derivative with respect to the input reaches.
    """

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.live: set[Value] = set()
        self.slots: dict[int, Slot] = {}
        self._stopped: dict[tuple[Value, Line], Value] = {}

    def add(self, step: Step, live: bool | None = None) -> list[Value]:
        """Append a step, and give its results. By default they are live if an argument is."""
        values = [Value(len(self.steps), index) for index in range(len(step.results))]
        self.steps.append(step)
        if not self.live.isdisjoint(step.inputs) if live is None else live:
            pairs = zip(values, step.results, strict=True)
            self.live.update(value for value, spec in pairs if _is_inexact(spec))
        return values

    def hold(
        self, tensor: torch.Tensor, storage: Storage, value: Value | None, **view: Any
    ) -> Slot:
        """Start to follow a tensor."""
        slot = Slot(tensor, storage, value, storage.writes, storage.writes, **view)
        self.slots[id(tensor)] = slot
        return slot

    def spec(self, value: Value) -> Spec:
        """The shape and dtype of a value."""
        spec = self.steps[value.step].results[value.index]
        assert spec is not None
        return spec

    def read(self, slot: Slot) -> Value:
        """What a tensor holds now."""
        if slot.value is None or slot.valid_at != slot.storage.writes:
            if slot.storage.origin == Origin.NOTHING:
                (slot.value,) = self.add(_constant(slot.tensor))
            else:
                assert slot.parent is not None
                view = _view_of(slot)
                args = self.read(slot.parent), *view.args[1:]
                slot.value = self.add(dataclasses.replace(view, args=args))[slot.index]
            slot.valid_at = slot.storage.writes
        return slot.value

    def write(self, slot: Slot, value: Value, origin: Origin) -> None:
        """Put a value into a tensor. Where autograd does not see that, the old derivative stays."""
        chain = list(_ancestry(slot))
        olds, unseen = list(map(self.read, chain)), not torch.is_grad_enabled()
        slot.storage.origin = origin
        histories = [each.history() for each in chain]
        slot.storage.writes += 1
        for at, each in enumerate(chain):
            if unseen and histories[at] is not None:
                value = self.straight_through(value, olds[at])
            each.value, each.valid_at = value, each.storage.writes
            if each.parent is not None:
                view, whole = _view_of(each), olds[at + 1]
                unseen |= view.name == "detach"
                args = whole, value, view.args[1:], view.kwargs, each.index
                put = Step(view.name, _put_back(view), args, [self.spec(whole)], current_line())
                (value,) = self.add(put)

    def stopped(self, value: Value, line: Line) -> Value:
        """The value without its derivative."""
        if value in self.live and (value, line) not in self._stopped:
            step = Step("detach", _stop_gradient, (value,), [self.spec(value)], line)
            (self._stopped[value, line],) = self.add(step, live=False)
        return self._stopped.get((value, line), value)

    def straight_through(self, exact: Value, smooth: Value) -> Value:
        """`exact`, with the derivative of `smooth`."""
        if smooth not in self.live:
            return exact
        step = Step("bpda", _declared, (exact, smooth), [self.spec(exact)], current_line())
        return self.add(step)[0]


def _ancestry(slot: Slot | None) -> Iterator[Slot]:
    while slot is not None:
        yield slot
        slot = slot.parent


def _view_of(slot: Slot) -> Step:
    assert slot.view is not None
    if slot.view.rule is None:
        raise UntranslatableError(f"the view {slot.view.name} has no translation")
    return slot.view


def _is_inexact(spec: Spec | None) -> bool:
    return spec is not None and jnp.issubdtype(spec.dtype, jnp.inexact)


def _constant(tensor: torch.Tensor) -> Step:
    """An axis along which nothing changes is stored once, so that no batch of zeros is baked in."""
    array = to_numpy(tensor)
    for axis in range(array.ndim if array.size else 0):
        if (array == (first := array.take([0], axis))).all():
            array = first
    args = (np.array(array, jax_dtype(tensor.dtype)),)
    return Step("constant", _broadcast, args, [spec_of(tensor)], current_line())


def _broadcast(call: Call, array: np.ndarray) -> Array:
    return jnp.broadcast_to(array, call.shape)


def _stop_gradient(call: Call, x: Array) -> Array:
    return jax.lax.stop_gradient(x)


def _declared(call: Call, exact: Array, smooth: Array) -> Array:
    return stand_in(exact, smooth)


def _put_back(view: Step) -> Callable[..., Array]:
    """The rule that writes a part into the whole that `view` takes it from."""

    def rule(call: Call, whole: Array, part: Array, args: Any, kwargs: Any, index: int) -> Array:
        def take(array: Array) -> Array:
            assert view.rule is not None
            taken = view.rule(call._replace(results=view.results), array, *args, **kwargs)
            return taken[index] if isinstance(taken, tuple | list) else taken

        if part.dtype != whole.dtype:
            raise NotImplementedError("a write through a view of another dtype")
        if not jnp.issubdtype(whole.dtype, jnp.floating):
            places = take(jnp.arange(math.prod(whole.shape)).reshape(whole.shape))
            return whole.ravel().at[places].set(part).reshape(whole.shape)
        # The transpose of a slice is a pad, which XLA fuses where it would not fuse a scatter.
        spread = jax.vjp(take, jnp.zeros_like(whole))[1]
        if part.size == whole.size:
            return spread(part)[0]
        return jnp.where(spread(jnp.ones_like(part))[0].astype(bool), spread(part)[0], whole)

    return rule
