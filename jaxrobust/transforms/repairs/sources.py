"""The line of the user's code that an equation came from."""

from pathlib import Path
from typing import NamedTuple

import jax
from jax.extend import core

from jaxrobust.program import compat

_JAX, _OURS = Path(jax.__file__).parent, Path(__file__).parents[1]
_BOUNDARY = str(_OURS / "models" / "model.py")
_HIDDEN = tuple(str(path) + "/" for path in (_JAX, _OURS / "models", _OURS / "gradients"))
_FRAMEWORKS = ("/flax/", "/equinox/", "/optax/", "/jaxtyping/", "/contextlib.py", "/functools.py")
_ACTIVATIONS = tuple(str(_JAX / "_src" / name) for name in ("nn/functions.py", "ops/special.py"))


class Source(NamedTuple):
    """Where an equation was written.

    Attributes:
        line: "file:line" in the user's code, or failing that in a framework's.
        activation: The function of `jax.nn`, or the like, that it is a part of, if any.
    """

    line: str
    activation: str


def source_of(eqn: core.JaxprEqn, enclosing: Source | None, cached: bool) -> Source:
    """Read the traceback. A jaxpr that JAX has `cached` has that of whoever called it first."""
    user = framework = activation = ""
    for file, line, function in compat.frames(eqn):
        if file == _BOUNDARY or user:
            break
        if file in _ACTIVATIONS:
            activation = function
        elif _slashed(file).startswith(tuple(map(_slashed, _HIDDEN))):
            continue
        elif any(name in _slashed(file) for name in _FRAMEWORKS):
            framework = framework or f"{file}:{line}"
        else:
            user = f"{file}:{line}"
    if enclosing is None:
        return Source(user or framework or "unknown", activation)
    if cached:
        return Source(enclosing.line, enclosing.activation or activation)
    return Source(user or enclosing.line, activation)


def calls_jax(eqn: core.JaxprEqn) -> bool:
    """Whether a call is of one of JAX's own functions."""
    return compat.callee_source(eqn).partition(" at ")[2].startswith(str(_JAX / "_src"))


def _slashed(path: str) -> str:
    return path.replace("\\", "/")
