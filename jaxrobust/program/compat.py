"""Everything that depends on the version of JAX."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend import core

from jaxrobust.errors import NotDifferentiableError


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
    return callee_source(eqn)


def frames(eqn: core.JaxprEqn) -> Iterator[tuple[str, int, str]]:
    """The file, line and function of each call that led to an equation, innermost first."""
    if (traceback := eqn.source_info.traceback) is not None:
        for frame in traceback.frames:
            yield frame.file_name, frame.line_num, frame.function_name


def callee_source(eqn: core.JaxprEqn) -> str:
    """The function behind a call, as "name at file:line"."""
    jaxpr = eqn.params.get("jaxpr", eqn.params.get("call_jaxpr"))
    return open_jaxpr(jaxpr)[0].debug_info.func_src_info or ""


@contextlib.contextmanager
def explained_differentiation() -> Iterator[None]:
    """Turn JAX's refusals to differentiate into one that says what to do."""
    try:
        yield
    except (ValueError, NotImplementedError) as error:
        text = str(error)
        loop = "Reverse-mode differentiation does not work for lax.while_loop" in text
        if not loop and "callbacks do not support JVP" not in text:
            raise
        raise NotDifferentiableError(
            f"JAX cannot differentiate the model's {'while_loop' if loop else 'host callback'}. "
            "Attack jrb.repair(model, x), wrap that stage in jrb.bpda, or let evaluate adapt."
        ) from error


def has_users_derivative(eqn: core.JaxprEqn) -> bool:
    """Whether an equation has a custom derivative that is not one of JAX's own."""
    source = custom_derivative_source(eqn).replace("\\", "/")
    return bool(source) and "jax/_src/" not in source


def is_library_relu(eqn: core.JaxprEqn) -> bool:
    """Whether a custom derivative is that of `jax.nn.relu` or `relu6`, and not a user's."""
    name, _, place = custom_derivative_source(eqn).partition(" at ")
    return name in ("relu", "relu6") and "jax/_src/nn/" in place.replace("\\", "/")
