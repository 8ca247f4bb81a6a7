"""How a defence is run on real inputs while it is read."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from jaxrobust.models.captured import Captured
from jaxrobust.models.model import Model
from jaxrobust.program.compat import Jitted
from jaxrobust.transforms.fast import plain_layout

T = TypeVar("T")


def probe(fn: Callable[..., T], model: Model, *arrays: Any, **settings: Any) -> T:
    """`fn(model, *arrays, **settings)`, compiled once, with convolutions that are fast in loops."""
    return _compiled(fn, Captured(model.functions()), tuple(settings.items()), model, *arrays)


@functools.partial(Jitted, static=(0, 1, 2))
def _compiled(fn: Callable[..., T], captured: Captured, settings: Any, *args: Any) -> T:
    return plain_layout(functools.partial(fn, **dict(settings)))(*args)
