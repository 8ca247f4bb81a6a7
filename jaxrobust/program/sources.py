"""The line of the user's code that an equation came from."""

from pathlib import Path
from typing import NamedTuple

import jax
from jax.extend import core

from jaxrobust.program import compat

_JAX, _OURS = Path(jax.__file__).parent.as_posix(), Path(__file__).parents[1].as_posix()
_BOUNDARY = f"{_OURS}/models/model.py"
_WRAPPERS = ("models/", "program/", "transforms/", "importers/bpda.py")
_HIDDEN = (f"{_JAX}/", *(f"{_OURS}/{name}" for name in _WRAPPERS))
_FRAMEWORKS = ("/flax/", "/equinox/", "/optax/", "/jaxtyping/", "/contextlib.py", "/functools.py")
_ACTIVATIONS = (f"{_JAX}/_src/nn/functions.py", f"{_JAX}/_src/ops/special.py")


class Source(NamedTuple):
    """Where an equation was written.

    Attributes:
        line: "file:line" in the user's code, or failing that in a framework's.
        activation: The function of `jax.nn`, or the like, that it is a part of, if any.
        cached: Whether it calls, or lies within, one of JAX's own functions. Their jaxprs keep the
            tracebacks of whoever called them first.
    """

    line: str
    activation: str
    cached: bool


def source_of(eqn: core.JaxprEqn, enclosing: Source | None) -> Source:
    """Read an equation's traceback, given the source of the call or loop that it is in."""
    user = framework = activation = ""
    traceback = eqn.source_info.traceback
    for frame in traceback.frames if traceback else ():
        file, line = frame.file_name.replace("\\", "/"), f"{frame.file_name}:{frame.line_num}"
        if file == _BOUNDARY or user:
            break
        if file in _ACTIVATIONS:
            activation = frame.function_name
        elif file.startswith(_HIDDEN):
            continue
        elif any(name in file for name in _FRAMEWORKS):
            framework = framework or line
        else:
            user = line
    if enclosing and enclosing.cached:
        return Source(enclosing.line, enclosing.activation or activation, True)
    line = user or (enclosing.line if enclosing else framework or "unknown")
    return Source(line, activation, compat.calls(eqn))
