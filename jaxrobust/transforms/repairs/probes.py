"""How a defence is run on real inputs while it is read."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from jaxrobust.models.model import Model
from jaxrobust.program.compat import Jitted
from jaxrobust.transforms.fast import plain_layout

T = TypeVar("T")


def probe(fn: Callable[..., T], model: Model, x: Any, *arrays: Any, **settings: Any) -> T:
    """`fn(model, x, *arrays, **settings)`, compiled once, with convolutions that suit loops."""
    return _compiled(fn, tuple(settings.items()), model.traced(x), x, *arrays)


@functools.partial(Jitted, static=(0, 1))
def _compiled(fn: Callable[..., T], settings: Any, *args: Any) -> T:
    return plain_layout(functools.partial(fn, **dict(settings)))(*args)
