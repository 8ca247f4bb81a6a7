"""An endpoint, and what it is declared to take and to give."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, get_args

import jax
import numpy as np
from jaxtyping import PyTree
from scipy import special

from jaxrobust.arrays import as_array, count, take_rows
from jaxrobust.errors import InputError
from jaxrobust.models.model import Model
from jaxrobust.threats.base import Threat

Output = Literal["logits", "probabilities", "labels"]
Encoding = Literal["float", "uint8"]
Combine = Literal["mean", "vote"]


@dataclass(frozen=True)
class Interface:
    """What an oracle was declared to be. See `Oracle` for the fields."""

    output: Output
    decimals: int | None
    top_k: int | None
    encoding: Encoding
    random: bool
    repeats: int
    combine: Combine
    version: str | None

    def describe(self) -> str:
        """What the attacker sees, in words."""
        parts: list[str] = ["labels only" if self.output == "labels" else self.output]
        parts += [f"top {self.top_k}"] * (self.top_k is not None)
        parts += [f"{self.decimals} decimals"] * (self.decimals is not None)
        parts += ["8-bit inputs"] * (self.encoding == "uint8")
        parts += [f"random, {self.combine} of {self.repeats}"] * self.random
        return ", ".join(parts)


@jax.tree_util.register_pytree_node_class
class Oracle:
    """A model that is reached only through counted queries.

    Args:
        fn: Any Python function of a NumPy batch, or a `Model`. With a `context`, it is called as
            `fn(x, context)`, with the entries of the rows in `x`. It may refuse a row by answering
            NaN, or the label -1, and may raise, in which case the call is charged and retried. A
            `Model` is made to answer as the other arguments say, and is attacked in compiled code
            where that changes nothing.
        output: `"logits"`, `"probabilities"` or `"labels"`. Any other numbers, such as a
            regression's, are passed on as they are by `"logits"`.
        decimals: The decimals that scores are rounded to.
        top_k: How many classes are reported. The others hold NaN.
        encoding: `"uint8"` sends each value as its level from 0 to 255, and needs a threat with
            `levels=256`.
        random: Whether one input can get different answers. A stochastic `Model` is random.
        repeats: How many answers make one observation of a random oracle. Each is charged.
        combine: `"mean"` judges the mean of the scores, and `"vote"` the majority of the answers.
            The default is the mean, except for labels.
        version: The target's version, for the report.

    Examples:
        >>> Oracle(lambda x: x.argmax(1), output="labels", version="v2").interface.describe()
        'labels only'
    """

    def __init__(
        self,
        fn: Callable[..., Any] | Model,
        *,
        output: Output,
        decimals: int | None = None,
        top_k: int | None = None,
        encoding: Encoding = "float",
        random: bool = False,
        repeats: int | None = None,
        combine: Combine | None = None,
        version: str | None = None,
    ) -> None:
        if not callable(fn):
            raise InputError(f"fn must be a function of a batch: got a {type(fn).__name__}.")
        combine = combine or ("vote" if output == "labels" else "mean")
        choices = {
            "output": (output, Output),
            "encoding": (encoding, Encoding),
            "combine": (combine, Combine),
        }
        for name, (value, allowed) in choices.items():
            if value not in get_args(allowed):
                raise InputError(f"{name} must be one of {get_args(allowed)}: got {value!r}.")
        if output == "labels" and (decimals is not None or top_k is not None or combine == "mean"):
            raise InputError('decimals, top_k and combine="mean" describe scores, not labels.')
        random = random or (isinstance(fn, Model) and fn.stochastic)
        repeats = int(count((5 if random else 1) if repeats is None else repeats, "repeats"))
        if repeats > 1 and not random:
            raise InputError(f"repeats={repeats} would pay for one answer again. Pass random=True.")
        self.fn = fn
        self.interface = Interface(
            output,
            None if decimals is None else int(count(decimals, "decimals", low=0)),
            None if top_k is None else int(count(top_k, "top_k")),
            encoding,
            random,
            repeats,
            combine,
            None if version is None else str(version),
        )

    def tree_flatten(self) -> tuple[tuple[Any], "Oracle"]:
        """A JAX model's weights are leaves, so that they can follow the caller's mesh."""
        return (self.fn,), self

    @classmethod
    def tree_unflatten(cls, oracle: "Oracle", children: tuple[Any]) -> "Oracle":
        """Undo `tree_flatten`."""
        return oracle.around(*children)

    def around(self, fn: Any) -> "Oracle":
        """The same interface around another function."""
        oracle = copy.copy(self)
        oracle.fn = fn
        return oracle

    def check_threat(self, threat: Threat) -> None:
        """Refuse a threat whose points the oracle would not see as they were verified."""
        if self.interface.encoding != "uint8":
            return
        if {"lower", "upper"} & set(threat.per_row):
            raise InputError(
                'encoding="uint8" maps the threat\'s bounds to 0 and 255, so they cannot be '
                "PerRow. Narrow each row's threat with a PerRow eps or mask."
            )
        if np.any(np.array(threat.levels) != 256):
            raise InputError(
                f'encoding="uint8" needs a threat with levels=256, but it has {threat.levels}. '
                "Otherwise rounding could undo a success, or push it outside the budget."
            )

    def send(
        self, points: np.ndarray, threat: Threat, key: Callable[[], Any], context: PyTree = None
    ) -> np.ndarray:
        """Make one call, uncounted, and read the answers as `read_answers` does."""
        return read_answers(self.call(points, threat, key, context), self.interface, len(points))

    def call(
        self, points: np.ndarray, threat: Threat, key: Callable[[], Any], context: PyTree = None
    ) -> Any:
        """Make one call, uncounted, in the oracle's encoding, and give its answers as they come."""
        if isinstance(self.fn, Model):
            model = self.fn.given(context).traced(points)
            return _simulate(model, self.interface, points, key() if model.stochastic else None)
        sent = to_bytes(points, threat) if self.interface.encoding == "uint8" else points.copy()
        return self.fn(sent) if context is None else self.fn(sent, jax.tree.map(np.array, context))


def to_bytes(points: np.ndarray, threat: Threat) -> np.ndarray:
    """Each value as its nearest of 256 levels between the threat's bounds."""
    lower, upper = np.asarray(threat.lower), np.asarray(threat.upper)
    levels = (points - lower) / np.where(upper > lower, upper - lower, 1) * 255
    return np.round(levels).astype(np.uint8)


def read_answers(answers: Any, interface: Interface, rows: int) -> np.ndarray:
    """Give labels as shape (rows,), and scores as logits. A refused row is -1, or all NaN."""
    values = np.asarray(as_array(answers, "The oracle's answer"))
    if values.shape[:1] != (rows,):
        raise InputError(f"The oracle answered with shape {values.shape} for {rows} rows.")
    values = values.astype(np.float64)
    if interface.output == "labels":
        if values.size != rows or (np.nan_to_num(values) % 1).any():
            raise InputError(
                f'output="labels" needs one whole number a row, but the answer has shape '
                f'{values.shape} and starts with {values.flat[0]:g}. For scores, pass "logits" or '
                '"probabilities".'
            )
        return np.maximum(np.nan_to_num(values.reshape(rows), nan=-1), -1).astype(np.int64)
    if interface.output == "probabilities":
        if (values < 0).any() or (values > 1 + 1e-3).any():
            raise InputError(
                f"The oracle's answers run from {np.nanmin(values):g} to {np.nanmax(values):g}, so "
                'they are not probabilities. Pass output="logits".'
            )
        if values.size == rows:
            values = np.stack([1 - values.ravel(), values.ravel()], axis=1)
        floor = 1e-300 if interface.decimals is None else 10.0**-interface.decimals / 4
        values = np.log(np.maximum(values, floor))
    if interface.top_k is not None:  # A missing class is below every reported one.
        missing = ~np.isfinite(values)
        lowest = np.where(missing, np.inf, values).min(-1, keepdims=True)
        lowest = np.where(np.isfinite(lowest), lowest, np.nan)
        guess = lowest - 1
        if interface.output == "probabilities":  # It also has no more than is left over.
            left = np.maximum(1 - np.nansum(np.exp(values), -1, keepdims=True), 1e-9)
            guess = -np.log(np.exp(-lowest) + 1 / left)
        values = np.where(missing, guess, values)
    return values.astype(np.float32)


_forward = jax.jit(lambda model, x, key: model(x, key))


def _simulate(model: Model, interface: Interface, points: np.ndarray, key: Any) -> np.ndarray:
    """Answer as an endpoint with this interface would. No row is added to the batch."""
    # Batches whose sizes are powers of two keep the number of compiled shapes small.
    sizes = [1 << bit for bit in range(len(points).bit_length()) if len(points) >> bit & 1]
    parts = np.split(np.arange(len(points)), np.cumsum(sizes)[:-1])
    keys = [None] * len(parts) if key is None else jax.random.split(key, len(parts))
    scores = np.concatenate(
        [
            _forward(model.given(take_rows(model.context, at)), points[at], key)
            for at, key in zip(parts, keys, strict=True)
        ]
    )
    scores = scores.astype(np.float64)
    if interface.output == "labels":
        return np.where(np.isnan(scores).any(1), -1, scores.argmax(1))
    if interface.output == "probabilities":
        scores = special.softmax(scores, axis=1)
    if interface.top_k is not None:
        np.put_along_axis(scores, np.argsort(-scores, axis=1)[:, interface.top_k :], np.nan, axis=1)
    return scores if interface.decimals is None else scores.round(interface.decimals)
