"""Everything that depends on the version of JAX."""

from collections.abc import Sequence
from typing import Any

from jax.extend import core


def under_transformation() -> bool:
    """Whether `jit`, `vmap`, `grad` or the like is running, even if no argument is a tracer."""
    with core.take_current_trace() as trace:
        return type(trace).__name__ != "EvalTrace"


def open_jaxpr(jaxpr: Any) -> tuple[core.Jaxpr, Sequence[Any]]:
    """A jaxpr and its constants, whether or not it is wrapped in a `ClosedJaxpr`."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def scan_arity(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's inputs are constants, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def bind(eqn: core.JaxprEqn, inputs: Sequence[Any]) -> list[Any]:
    """Apply an equation unchanged."""
    with eqn.ctx.manager:
        outputs = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))
    return list(outputs) if eqn.primitive.multiple_results else [outputs]


def custom_derivative_source(eqn: core.JaxprEqn) -> str:
    """The function behind a `custom_jvp` or `custom_vjp` call, as "name at file:line"."""
    if not eqn.primitive.name.startswith(("custom_jvp_call", "custom_vjp_call")):
        return ""
    return open_jaxpr(eqn.params["call_jaxpr"])[0].debug_info.func_src_info or ""


def is_library_relu(eqn: core.JaxprEqn) -> bool:
    """Whether a custom derivative is that of `jax.nn.relu` or `relu6`, and not a user's."""
    name, _, place = custom_derivative_source(eqn).partition(" at ")
    return name in ("relu", "relu6") and "jax/_src/nn/" in place.replace("\\", "/")
