"""Everything that depends on the version of JAX."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import jax
from jax.extend import core

from jaxrobust.errors import NotDifferentiableError

T = TypeVar("T")

_OLDER_EMITTERS = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
"""XLA's older code generator for the CPU takes half as long, and its loops run as fast."""


def under_transformation() -> bool:
    """Whether `jit`, `vmap`, `grad` or the like is running, even if no argument is a tracer."""
    with core.take_current_trace() as trace:
        return type(trace).__name__ != "EvalTrace"


def on_device(device: jax.Device) -> Any:
    """The sharding of an array that is whole on one device. Its name differs by version."""
    make: Any = getattr(jax.sharding, "make_single_device_sharding", None)
    return (make or jax.sharding.SingleDeviceSharding)(device)


def is_out_of_xla_memory(error: Exception) -> bool:
    """Whether XLA, or a library that it calls, could not allocate."""
    signs = "RESOURCE_EXHAUSTED", "Out of memory", "ALLOC_FAILED"
    is_runtimes = isinstance(error, jax.errors.JaxRuntimeError | ValueError)
    return is_runtimes and any(sign in str(error) for sign in signs)


def needs_explicit_axes(error: ValueError) -> bool:
    """Whether a function failed because it names mesh axes that are Auto here."""
    return any(sign in str(error) for sign in ("of type Auto", "does not evenly divide"))


class Jitted(Generic[T]):
    """`jax.jit`, with the compiler's options of this library unless it is part of the caller's.

    Most programs do too little work to repay optimising them on a CPU, so that has to be asked for.
    """

    def __init__(
        self,
        fn: Callable[..., T],
        static: Sequence[int] = (),
        *,
        donated: Sequence[int] = (),
        optimised: bool = False,
    ) -> None:
        self._nested = jax.jit(fn, static_argnums=static)
        self._jit = functools.partial(jax.jit, fn, static_argnums=static, donate_argnums=donated)
        self._optimised = optimised

    def __call__(self, *args: Any) -> T:
        """JAX takes options only for the outermost program."""
        return (self._nested if under_transformation() else self.outermost)(*args)

    @functools.cached_property
    def outermost(self) -> Any:
        """The jitted function, to lower or to call outside a trace."""
        # Level 1 vectorises, and runs as fast as the higher ones. Splitting a program among threads
        # adds a third to the work, and programs are compiled side by side anyway.
        level = self._optimised and not jax.config.values["jax_disable_most_optimizations"]
        options = _OLDER_EMITTERS | {
            "xla_backend_optimization_level": int(level),
            "xla_cpu_parallel_codegen_split_count": 1,
            # A model's layers follow one another, so a schedule for concurrency only costs cache.
            "xla_cpu_enable_concurrency_optimized_scheduler": False,
        }
        return self._jit(compiler_options=options if jax.default_backend() == "cpu" else None)


def open_jaxpr(jaxpr: Any) -> tuple[core.Jaxpr, Sequence[Any]]:
    """A jaxpr and its constants, whether or not it is wrapped in a `ClosedJaxpr`."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def scan_arity(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's inputs are constants, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def callee(eqn: core.JaxprEqn) -> Any:
    """The jaxpr behind a call, a `remat` or a custom derivative, and otherwise `None`."""
    is_call = has_custom_derivative(eqn) or eqn.primitive.name in ("jit", "closed_call", "remat2")
    return eqn.params.get("jaxpr", eqn.params.get("call_jaxpr")) if is_call else None


def name_of_callee(eqn: core.JaxprEqn) -> str:
    """The function that an equation calls, as "name at file:line". Empty if it calls none."""
    jaxpr = callee(eqn)
    return "" if jaxpr is None else open_jaxpr(jaxpr)[0].debug_info.func_src_info or ""


def calls(eqn: core.JaxprEqn, *names: str, within: str = "jax/_src/") -> bool:
    """Whether it calls one of JAX's functions, or one `within` another path, by any given name."""
    name, _, place = name_of_callee(eqn).replace("\\", "/").partition(" at ")
    return within in place and (not names or name in names)


def is_callback_wrapper(param: Any) -> bool:
    """Whether it is the record in which `pure_callback` and `io_callback` keep their function."""
    return hasattr(param, "callback_func")


def has_custom_derivative(eqn: core.JaxprEqn) -> bool:
    """Whether an equation is a `custom_jvp` or `custom_vjp` call."""
    return eqn.primitive.name.startswith(("custom_jvp_call", "custom_vjp_call"))


def has_users_derivative(eqn: core.JaxprEqn) -> bool:
    """Whether an equation has a custom derivative that is not one of JAX's own."""
    return has_custom_derivative(eqn) and not calls(eqn)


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
            f"JAX cannot differentiate the model's {'while_loop' if loop else 'host callback'}.",
            "Attack jrb.repair(model, x), wrap that stage in jrb.bpda, or let evaluate adapt.",
        ) from error
