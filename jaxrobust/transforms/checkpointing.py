"""Exact gradients through long loops, such as samplers, without every round's activations."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxrobust.program import RuleSet, Step, Values, rewritten
from jaxrobust.program.interpreter import enter, equations

T = TypeVar("T")

_MOST_KEPT = 8
"""A scan of up to so many rounds is left as it is."""
_MOST_CARRIED = 32
"""A longer one does not even keep what it carries for every round."""


def checkpointed(fn: Callable[..., T]) -> Callable[..., T]:
    """`fn`, whose backward pass computes each round of a long scan again."""

    def apply(step: Step, values: Values) -> list[Any] | None:
        return enter(step, values, rules, scan=_scan) if is_long_scan(step.eqn) else None

    rules = RuleSet(apply)
    return rewritten(fn, rules)


def is_long_scan(eqn: core.JaxprEqn) -> bool:
    """Whether it is worth computing again, and can be: the host is never called twice."""
    if eqn.primitive.name != "scan" or eqn.params["length"] <= _MOST_KEPT or eqn.effects:
        return False
    return not any(inner.primitive.name.endswith("_callback") for inner in equations(eqn))


def carries_kept(length: int) -> int:
    """About how many of a long scan's carries its backward pass holds at once."""
    return length if length <= _MOST_CARRIED else 2 * math.isqrt(length)


def _scan(body: Any, carry: Any, xs: Any, length: int, reverse: bool, unroll: Any) -> Any:
    """`lax.scan`, in blocks of the square root of its length, which are computed again too."""
    again = functools.partial(jax.checkpoint, prevent_cse=False)
    rounds = functools.partial(lax.scan, again(body), unroll=unroll)
    if length <= _MOST_CARRIED:
        return rounds(carry, xs, length, reverse)
    size, order = math.isqrt(length), slice(None, None, -1 if reverse else 1)
    blocks, left = divmod(length, size)
    carry, first = rounds(carry, [x[order][:left] for x in xs], left)
    later = [x[order][left:].reshape(blocks, size, *x.shape[1:]) for x in xs]
    carry, rest = lax.scan(again(functools.partial(rounds, length=size)), carry, later, blocks)
    rest = [lax.collapse(y, 0, 2) for y in rest]
    return carry, [jnp.concatenate(pair)[order] for pair in zip(first, rest, strict=True)]
