"""Deciding a property of an ONNX network: attack first, and then bound and split."""

import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrobust.api.run import run
from jaxrobust.arrays import as_key, setting
from jaxrobust.attacks.apgd import APGD
from jaxrobust.certificates.proof import prove
from jaxrobust.certificates.region import Region
from jaxrobust.certificates.scores import require_agreement
from jaxrobust.certificates.unsafe import Unsafe
from jaxrobust.errors import CannotBoundError, InputError
from jaxrobust.importers.onnx.model import declared_shape, from_onnx
from jaxrobust.models.model import Model, from_function
from jaxrobust.objectives.custom import Goal
from jaxrobust.threats.linf import Linf
from jaxrobust.vnnlib.reader import Case, Property, read_property

_ROWS = 256
_ENTRIES = 1 << 17
"""An attack takes `_ROWS` starts at once, or fewer if they would have more inputs than this."""
_LATER_ROUNDS = 8


class Answer(NamedTuple):
    """What was decided. It prints as VNN-COMP's result files do.

    Attributes:
        word: `"sat"`, `"unsat"`, `"unknown"` or `"timeout"`.
        inputs: For `"sat"`, the counterexample.
        outputs: What onnxruntime gives for it.
        reason: For `"unknown"`, why.
    """

    word: str
    inputs: Sequence[float] = ()
    outputs: Sequence[float] = ()
    reason: str = ""

    def __str__(self) -> str:
        pairs = [
            f"({kind}_{index} {np.format_float_positional(value, trim='0')})"
            for kind, values in (("X", self.inputs), ("Y", self.outputs))
            for index, value in enumerate(values)
        ]
        return self.word + ("\n(" + "\n ".join(pairs) + ")" if pairs else "")


def solve(network: Path, path: Path, *, timeout: float, seed: int) -> Answer:
    """Look for an unsafe input, or prove that there is none. Time is checked between programs."""
    deadline = time.monotonic() + float(setting(timeout, "--timeout"))
    stated = read_property(path)
    solver = _Solver(from_onnx(network), stated, seed, deadline)
    try:
        return solver.attack(solver.cases) or solver.bound()
    except TimeoutError:
        return Answer("timeout")


class _Solver:
    """A network and the cases of a property."""

    def __init__(self, model: Model, stated: Property, seed: int, deadline: float) -> None:
        if model.original is None:
            raise InputError(f"No counterexample could be replayed. {model.note}")
        self.shape = _row_shape(model, stated)
        self.runtime = model.original
        self.model = model.traced(np.zeros((1, *self.shape), np.float32))
        self.cases = stated.cases
        self.deadline = deadline
        self.key = as_key(seed)
        self.random = np.random.default_rng(seed)

    def attack(self, cases: Sequence[Case]) -> Answer | None:
        """Give each case at least one random start, and replay the best point of each."""
        rows = min(max(_ENTRIES // math.prod(self.shape), 1), _ROWS)
        model = from_function(_within_box, self.model)
        most = max((len(case.limits) for case in self.cases), default=0)
        for first in range(0, len(cases), rows):
            self._check_time()
            some = cases[first : first + rows]
            batch = [some[row % len(some)] for row in range(rows)]
            low, high, directions, limits = _stacked(batch, most)
            box = low.reshape(rows, *self.shape), high.reshape(rows, *self.shape)
            starts = self.random.random((rows, *self.shape), np.float32)
            found = run(
                APGD(),
                model,
                Linf(1.0),
                starts,
                (directions, limits),
                key=self.key,
                context=box,
                goal=_GOAL,
                until="budget",
            )
            shares = np.asarray(found.x_adv).reshape(rows, -1)
            losses = np.nan_to_num(found.loss, nan=-np.inf)
            for index, case in enumerate(some):
                own = slice(index, None, len(some))
                share = shares[own][losses[own].argmax()]
                if answer := self._replayed(case.low * (1 - share) + case.high * share, [case]):
                    return answer
        return None

    def bound(self) -> Answer:
        """Prove each box safe. Attack again those that are left."""
        left: list[Case] = []
        reason = "No attack found a counterexample, and the bounds do not rule one out."
        try:
            for cases in _by_box(self.cases):
                self._check_time()
                region, unsafe = self._claim(cases)
                proof = prove(
                    self.model, None, region, unsafe, boxes=math.inf, deadline=self.deadline
                )
                if proof.point is not None and (answer := self._replayed(proof.point, cases)):
                    return answer
                if proof.margin > 0:
                    require_agreement(proof.outputs.ravel(), self._outputs(region.box.centre))
                else:
                    left += cases
        except CannotBoundError as error:
            left = self.cases
            reason = f"No attack found a counterexample. {error}"
        for _ in range(_LATER_ROUNDS):
            if answer := self.attack(left):
                return answer
        return Answer("unknown", reason=reason) if left else Answer("unsat")

    def _claim(self, cases: Sequence[Case]) -> tuple[Region, Unsafe]:
        """The cases of one box, in float32. The bounds allow for the rounding of the conditions."""
        low, high = cases[0].low.reshape(self.shape), cases[0].high.reshape(self.shape)
        unsafe = Unsafe(
            np.concatenate([case.directions for case in cases], dtype=np.float32),
            np.concatenate([case.limits for case in cases], dtype=np.float32),
            np.repeat(np.arange(len(cases)), [len(case.limits) for case in cases]),
        )
        return Region.between(_rounded(low, -np.inf), _rounded(high, np.inf)), unsafe

    def _replayed(self, point: np.ndarray, cases: Sequence[Case]) -> Answer | None:
        """The answer, if onnxruntime finds the nearest float32 point of the cases' box unsafe.

        Where a side is so narrow that it holds no float32, the network gets its bound, rounded.
        """
        low, high = cases[0].low, cases[0].high
        narrow = np.clip(np.float32(point).ravel(), _rounded(low, np.inf), _rounded(high, -np.inf))
        inputs = np.clip(narrow, low, high)
        outputs = self._outputs(inputs).astype(np.float64)
        if not np.isfinite(outputs).all():
            return None
        if any((case.directions @ outputs >= case.limits).all() for case in cases):
            return Answer("sat", inputs.tolist(), outputs.tolist())
        return None

    def _outputs(self, inputs: Any) -> np.ndarray:
        row = jnp.asarray(inputs, jnp.float32).reshape(1, *self.shape)
        return np.asarray(self.runtime(row)).ravel()

    def _check_time(self) -> None:
        if time.monotonic() >= self.deadline:
            raise TimeoutError


def _row_shape(model: Model, stated: Property) -> tuple[int, ...]:
    """The shape of one input, once the network's sizes are known to be the property's."""
    declared = declared_shape(model) or (None, stated.inputs)
    for row in (declared[1:], declared):
        shape = tuple(size or 1 for size in row)
        if shape and math.prod(shape) == stated.inputs:
            outputs = jax.eval_shape(model, jax.ShapeDtypeStruct((1, *shape), np.float32)).size
            if outputs != stated.outputs:
                raise InputError(
                    f"The network has {outputs} outputs, but the property has {stated.outputs}."
                )
            return shape
    raise InputError(
        f"The network's input has shape {declared}, but the property has {stated.inputs} inputs."
    )


def _by_box(cases: Sequence[Case]) -> list[list[Case]]:
    groups: dict[bytes, list[Case]] = {}
    for case in cases:
        groups.setdefault(case.low.tobytes() + case.high.tobytes(), []).append(case)
    return list(groups.values())


def _stacked(cases: Sequence[Case], conditions: int) -> list[np.ndarray]:
    """Each field of the cases, in float32, with conditions repeated until each has so many."""
    filled = (
        case._replace(
            directions=np.resize(case.directions, (conditions, case.directions.shape[1])),
            limits=np.resize(case.limits, conditions),
        )
        for case in cases
    )
    return [np.array(field, np.float32) for field in zip(*filled, strict=True)]


def _rounded(values: np.ndarray, towards: float) -> np.ndarray:
    """To float32, towards plus or minus infinity."""
    narrow = values.astype(np.float32)
    wrong_way = narrow < values if towards > 0 else narrow > values
    return np.where(wrong_way, np.nextafter(narrow, np.float32(towards)), narrow)


def _within_box(model: Model, share: Array, box: tuple[Array, Array]) -> Array:
    """Every box becomes the unit cube, so that one attack serves them all."""
    low, high = box
    return model(low * (1 - share) + high * share).reshape(len(share), -1)


def _least_excess(outputs: Array, conditions: Sequence[Array]) -> Array:
    directions, limits = conditions
    return jnp.min(jnp.sum(directions * outputs[:, None], axis=2) - limits, axis=1)


_GOAL = Goal(_least_excess, lambda outputs, conditions: _least_excess(outputs, conditions) >= 0)
