"""Writing down the ATen operations that some code runs.

What depends on the input is a fake tensor, which has a shape and no data. All else is computed for
real, so code may read a constant or a weight into Python. Everything is on the CPU, wherever the
module lives, so that no operation of cuDNN's is recorded.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from jaxtyping import Array
from torch import Tensor
from torch._decomp import decomposition_table
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from jaxrobust.importers.pytorch import operators
from jaxrobust.importers.pytorch.derivatives import Derivatives
from jaxrobust.importers.pytorch.graph import Call, Graph, Step, Value
from jaxrobust.importers.pytorch.idioms import with_declared_surrogate, without_expansion
from jaxrobust.importers.pytorch.lines import TooLongError, UntranslatableError, current_line
from jaxrobust.importers.pytorch.memory import Memory, Origin, Slot, Storage
from jaxrobust.importers.pytorch.rules import find_rule
from jaxrobust.importers.pytorch.steps import HostStep
from jaxrobust.importers.pytorch.tensors import is_inexact, jax_dtype, leaves, map_leaves, spec_of

MOST_STEPS = 10_000
"""Recording so many takes a few seconds, and is done for each size of batch."""
_READS_DATA = {"numpy", "tolist", "__array__", "__dlpack__", "data_ptr", "apply_", "__reduce_ex__"}


class Recorder(TorchDispatchMode):
    """Records while `active`.

    Attributes:
        weights: The value of each weight that has been read, by name.
        forgotten: How many steps belong to attempts that were given up.
    """

    def __init__(self, weights: Mapping[str, Tensor], fakes: FakeTensorMode | None = None) -> None:
        super().__init__()
        self.memory = Memory()
        self.derivatives = Derivatives(self.memory)
        self.weights: dict[Value, str] = {}
        self._names = {id(weight): name for name, weight in weights.items()}
        self._fakes = fakes or FakeTensorMode()
        self._follows_autograd, self.is_paused = fakes is None, False
        self.forgotten = 0
        self._decompositions: dict[Any, Graph | None] = {}
        self._outside: list[Tensor] = []

    @property
    def spent(self) -> int:
        """How many steps have been recorded, less those that were `forgotten`."""
        return len(self.memory.steps) - self.forgotten

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Record what runs meanwhile."""
        with _Functions(self), self:
            yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Let code run as it would without a recorder."""
        before, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = before

    def blank(self, shape: Sequence[int], dtype: torch.dtype, value: Value | None = None) -> Tensor:
        """A tensor with no data, which holds `value`, or else is a new input."""
        with self.paused(), self._fakes:
            tensor = torch.empty(tuple(shape), dtype=dtype, device="cpu")
            spec = spec_of(tensor)
        if value is None:
            (value,) = self.memory.add(Step("input", None, (), [spec], current_line()))
        return self.hold(tensor, value)

    def hold(self, tensor: Tensor, value: Value) -> Tensor:
        """From now on the tensor stands for `value`, whatever data it has."""
        return self.memory.hold(tensor, Storage(Origin.INPUT), value).tensor

    def slot(self, tensor: Tensor) -> Slot:
        """A tensor's slot. One from outside is replaced with an alias, so that it never changes."""
        if (slot := self.memory.slots.get(id(tensor))) is not None:
            return slot
        if isinstance(tensor, FakeTensor):
            raise UntranslatableError("a tensor was made by code that cannot be followed")
        with self.paused():
            alias = tensor.detach().cpu()
            alias = alias.clone() if alias.is_inference() else alias
            alias = alias.contiguous() if alias.layout == torch.strided else alias
            if (name := self._names.get(id(tensor))) is None:
                slot = self.memory.hold(alias, Storage(Origin.NOTHING, outside=True), None)
            else:
                (value,) = self.memory.add(Step(name, None, (), [spec_of(alias)], current_line()))
                slot = self.memory.hold(alias, Storage(Origin.WEIGHTS, outside=True), value)
                self.weights[value] = name
        self.memory.slots[id(tensor)] = slot
        self._outside.append(tensor)  # This keeps its id from being used again.
        return slot

    def operand(self, tensor: Tensor) -> Value:
        """The value that an operation gets for a tensor."""
        with self.paused():
            slot = self.slot(tensor)
            if self._follows_autograd:
                return self.derivatives.operand(slot)
            return self.memory.read(slot)

    def read_into_python(self, tensor: Tensor, how: str) -> None:
        """Allow it, unless the tensor has no data."""
        if self.slot(tensor).storage.origin == Origin.INPUT:
            raise UntranslatableError(f"{how} needs the values in a tensor")

    def assign_data(self, tensor: Tensor, data: Tensor) -> None:
        """`tensor.data = data`, which changes the values and leaves the history."""
        slot = self.slot(tensor)
        if slot.storage.outside or (tensor.shape, tensor.dtype) != (data.shape, data.dtype):
            raise UntranslatableError("a weight, a shape or a dtype is replaced through .data")
        with self.paused(), torch.no_grad():
            value = self.operand(data)
            if slot.history() is not None:
                value = self.memory.straight_through(value, self.derivatives.value(slot))
        self.hold(tensor, value)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if self.is_paused or func.namespace in ("prim", "profiler"):
            return func(*args, **kwargs)
        if self.spent > MOST_STEPS:
            raise TooLongError(f"it is too long to translate, with over {MOST_STEPS:,} operations")
        if func is torch.ops.aten.lift_fresh.default and id(args[0]) not in self.memory.slots:
            fresh = args[0].cpu()
            return self.memory.hold(fresh, Storage(Origin.NOTHING), None).tensor
        if operators.is_composite(func) and find_rule(func, args, kwargs) is None:
            with self:  # Where autograd is bypassed, nothing else takes these apart.
                return func.decompose(*args, **kwargs)
        if "device" in kwargs:
            kwargs |= {"device": torch.device("cpu")} | dict.fromkeys({"pin_memory"} & {*kwargs})
        args, kwargs = map_leaves(lambda t: self.slot(t).tensor, Tensor, (args, kwargs))
        with self.paused():
            if func.is_view or torch.Tag.inplace_view in func.tags:
                return self._view(func, args, kwargs)
            return self._compute(func, args, kwargs)

    def _view(self, func: Any, args: Any, kwargs: Any) -> Any:
        parent = self.slot(args[0])
        if parent.storage.origin != Origin.NOTHING and self._follows_autograd:
            self.derivatives.value(parent)
        if torch.Tag.inplace_view in func.tags:
            if parent.storage.outside:
                raise UntranslatableError(f"{func} changes the module's own state")
            parent.tensor = parent.tensor.detach()
        name, line = operators.plain_name(func), current_line()
        view_args = operators.view_arguments(name, args)
        results = func(*args, **kwargs)
        parts = results if isinstance(results, tuple | list) else [results]
        rule = find_rule(func, view_args, kwargs)
        view = Step(name, rule, view_args, list(map(spec_of, parts)), line)
        cut = name == "detach" or not torch.is_grad_enabled()
        link = {"parent": parent, "view": view, "detached_at": line if cut else parent.detached_at}
        values: Sequence[Value | None] = [None] * len(parts)
        if parent.storage.origin != Origin.NOTHING and view.rule is not None:
            whole = self.memory.read(parent)
            values = self.memory.add(dataclasses.replace(view, args=(whole, *view.args[1:])))
        for index, (part, value) in enumerate(zip(parts, values, strict=True)):
            self.memory.hold(part, parent.storage, value, index=index, **link)
        return results

    def _compute(self, func: Any, args: Any, kwargs: Any) -> Any:
        tensors = leaves(Tensor, (args, kwargs))
        origin = max((self.slot(t).storage.origin for t in tensors), default=Origin.NOTHING)
        origin = Origin.INPUT if operators.draws(func, args, kwargs) else origin
        if kwargs.get("generator") is not None:  # Its seed may be fixed.
            raise UntranslatableError("it draws from a generator of its own")
        target = operators.written(func, args, kwargs)
        if target is not None and self.slot(target).storage.outside:
            raise UntranslatableError(f"{func} changes the module's own state")
        if operators.depends_on_values(func, args):
            for tensor in tensors if origin == Origin.INPUT else ():
                self.read_into_python(tensor, operators.describe(func))
            origin = Origin.NOTHING
        if origin == Origin.NOTHING:
            results = func(*args, **kwargs)
            if target is not None:
                self.slot(target).storage.writes += 1
            for part in leaves(Tensor, results) if target is None else ():
                self.memory.hold(part, Storage(origin), None)
            return results

        operands = map_leaves(self.operand, Tensor, (args, kwargs))
        if target is not None:
            (value,) = self._record(func, args, kwargs, operands, [target])
            self.memory.write(self.slot(target), value, origin)
            return func(*args, **kwargs) if origin == Origin.WEIGHTS else target
        if origin == Origin.WEIGHTS:
            results = func(*args, **kwargs)
        else:
            fake_args, fake_kwargs = map_leaves(self._as_fake, Tensor, (args, kwargs))
            with self._fakes:
                results = func(*fake_args, **fake_kwargs)
        parts = list(results) if isinstance(results, tuple | list) else [results]
        if any(isinstance(part, Tensor) for part in parts):
            values = self._record(func, args, kwargs, operands, parts)
            resolves = func is torch.ops.aten.clone.default and (
                args[0].is_conj() or args[0].is_neg()
            )
            for part, value in zip(parts, values, strict=True):
                if isinstance(part, Tensor):
                    self.memory.hold(part, Storage(origin), value, is_resolved=resolves)
        return results

    def _record(self, func: Any, args: Any, kwargs: Any, operands: Any, parts: Any) -> list[Value]:
        """Add a step: by a rule, by PyTorch's decomposition into simpler steps, or on the host."""
        if any(map(self._would_lose_bits, leaves(Tensor, args))):
            raise UntranslatableError("it computes in float64, and JAX's 64-bit mode is off")
        results = [spec_of(part) if isinstance(part, Tensor) else None for part in parts]
        step = Step(operators.plain_name(func), None, operands[0], results, current_line())
        step.draws = operators.draws(func, args, kwargs)
        if (rule := find_rule(func, args, kwargs)) is not None:
            step.rule, step.kwargs = rule, operators.settings(operands[1])
            first, *others = self.memory.add(step)
            first = without_expansion(self.memory, first)
            return [with_declared_surrogate(self.memory, first), *others]
        func = operators.without_mutation(func)
        tensors, values = leaves(Tensor, (args, kwargs)), leaves(Value, operands)
        call = operators.on_tensors(func, args, kwargs)
        if (decomposed := self._decomposed(func, args, kwargs)) is not None:
            step.rule, step.args = _call_graph, (decomposed, *values)
            return self.memory.add(step)
        reason = f"{func} has no translation, at {step.line}"
        live = [value in self.memory.live for value in values]
        host = HostStep(call, None, (), None, tensors, live, reason, repr(operands))
        step.rule, step.args = host.rule, (host, *values)
        return self.memory.add(step)

    def _decomposed(self, func: Any, args: Any, kwargs: Any) -> Graph | None:
        """A loop makes the same call in each round, and it is decomposed once."""
        shapes = map_leaves(lambda t: (t.shape, t.dtype), Tensor, (args, kwargs))
        call = func, repr(shapes), current_line()
        if call not in self._decompositions:
            self._decompositions[call] = self._decompose(func, args, kwargs)
        return self._decompositions[call]

    def _decompose(self, func: Any, args: Any, kwargs: Any) -> Graph | None:
        if (decomposition := decomposition_table.get(func)) is None:
            return None
        inner = Recorder({}, self._fakes)
        args, kwargs = map_leaves(lambda t: inner.blank(t.shape, t.dtype), Tensor, (args, kwargs))
        try:
            with inner:
                results = decomposition(*args, **kwargs)
            parts = results if isinstance(results, tuple | list) else [results]
            nothing = inner.blank((), torch.bool)
            outputs = [inner.operand(nothing if part is None else part) for part in parts]
        except (UntranslatableError, RuntimeError):
            return None
        graph = Graph(inner.memory.steps, outputs)
        return None if any(step.rule is HostStep.rule for step in graph.all_steps()) else graph

    def _as_fake(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, FakeTensor):
            return tensor
        with self._fakes:
            return torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu"
            )

    def _would_lose_bits(self, tensor: Tensor) -> bool:
        wide = is_inexact(tensor) and jax_dtype(tensor.dtype).itemsize < tensor.dtype.itemsize
        return wide and self.slot(tensor).storage.origin == Origin.INPUT


class _Functions(TorchFunctionMode):
    """Sees the calls that never become operations, and swaps each weight for its alias."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, kwargs = self._recorder, kwargs or {}
        if recorder.is_paused:
            return func(*args, **kwargs)
        args, kwargs = map_leaves(lambda t: recorder.slot(t).tensor, Tensor, (args, kwargs))
        if func == Tensor.data.__set__:
            return recorder.assign_data(*args)
        if (name := getattr(func, "__name__", "")) in _READS_DATA:
            recorder.read_into_python(args[0], "NumPy" if name == "__array__" else f"{name}()")
        return func(*args, **kwargs)


def _call_graph(call: Call, graph: Graph, *inputs: Array) -> list[Array]:
    """A decomposition's inputs are its first steps."""
    given: dict[Value, Any] = dict.fromkeys(graph.inputs, False)  # For results that are None.
    given |= {Value(number): array for number, array in enumerate(inputs)}
    return graph.run(given, None if call.model_key is None else call.key)
