"""A function or a model at another precision, made by rewriting its program."""

import functools
from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jaxtyping import Array, PRNGKeyArray

from jaxrobust.errors import InputError
from jaxrobust.models.model import Model
from jaxrobust.program import Program, RuleSet, Step, Value, Values, compat, rewritten
from jaxrobust.program.interpreter import Rule, call, trace
from jaxrobust.transforms.bpda import is_declared
from jaxrobust.transforms.survey import HALF_PRECISION

F = TypeVar("F", bound=Callable[..., Any])

_NEED_THEIR_DTYPES = ("bitcast_convert_type", "pure_callback")
_PRODUCTS = ("conv_general_dilated", "dot_general")
_ARITHMETIC = ("add", "sub", "mul", "div", "neg", "abs", "max", "min", "clamp", "reduce_window_max")
_CHOICES = ("gt", "ge", "lt", "le", "select_n")
_MOVES = ("reshape", "transpose", "squeeze", "broadcast_in_dim", "slice", "pad", "concatenate")
_MANTISSA_BITS = {"tensorfloat32": 10, "bfloat16": 7}
_DEFAULT, _HIGHEST = (lax.Precision.DEFAULT,) * 2, (lax.Precision.HIGHEST,) * 2


def emulate_matmuls(fn: F, precision: Literal["tensorfloat32", "bfloat16"]) -> F:
    """`fn`, with float32 products rounded as on an NVIDIA card or a TPU, on any device.

    Both operands of each matmul and convolution at the default precision are rounded, in the
    backward pass too, and the sums stay float32. One that asks for another precision is left
    alone, as under `jax.default_matmul_precision`. The result has no forward-mode derivative.

    Args:
        fn: A model, or a function of arrays.
        precision: `"tensorfloat32"` for an NVIDIA card, or `"bfloat16"` for a TPU.

    Examples:
        >>> float(emulate_matmuls(jnp.dot, "bfloat16")(jnp.array([1.001]), jnp.ones(1)))
        1.0
    """
    if precision not in _MANTISSA_BITS:
        raise InputError(f"precision must be one of {tuple(_MANTISSA_BITS)}: got {precision!r}.")
    if isinstance(fn, Model):
        return _as_model(emulate_matmuls, fn, precision)

    def rounded(step: Step, values: Values) -> list[Any] | None:
        if step.name not in _PRODUCTS or step.params["precision"] not in (None, _DEFAULT):
            return None
        bits = _MANTISSA_BITS[precision]
        operands = [
            lax.reduce_precision(array, 8, bits) if value.aval.dtype == jnp.float32 else array
            for value, array in zip(step.inputs, values.read(step.inputs), strict=True)
        ]
        return step.bind(operands, precision=_HIGHEST)

    def apply(step: Step, values: Values) -> list[Any] | None:
        has_backward_products = step.name in _PRODUCTS or _hides_backward_pass(step)
        return _in_both_passes(rounded, step, values) if has_backward_products else None

    return cast(F, rewritten(fn, RuleSet(apply)))


def at_highest_precision(fn: F) -> F:
    """A model or a function of arrays, with every matmul and convolution at the highest precision.

    `jax.default_matmul_precision` acts only while a product is traced. So it misses a jaxpr made
    earlier, a product that names its precision, and a custom backward pass. This reaches them all.
    """
    if isinstance(fn, Model):
        return _as_model(at_highest_precision, fn)

    def highest(step: Step, values: Values) -> list[Any] | None:
        if step.name not in _PRODUCTS:
            return None
        return step.bind(values.read(step.inputs), precision=_HIGHEST)

    def apply(step: Step, values: Values) -> list[Any] | None:
        if _hides_backward_pass(step):
            return _in_both_passes(highest, step, values)
        return highest(step, values)

    # Under the setting, an emulation within `fn` rounds nothing, just as the hardware would not.
    return cast(F, rewritten(jax.default_matmul_precision("highest")(fn), RuleSet(apply)))


def in_bfloat16(fn: F) -> F:
    """A float32 model or function, with most of its work in bfloat16: a `search_model` for speed.

    Convolutions and matmuls run in bfloat16, whatever precision they ask for. So do arithmetic,
    ReLUs and max-pools on their results, until those meet a float32 value that depends on the
    input. The rest stays float32: inputs, outputs, preprocessing, reductions, squares,
    transcendental functions, what a loop carries, and the result of a last matmul.

    Args:
        fn: A model, or a function that closes over its weights. Its arguments count as the input.

    Examples:
        >>> layer = in_bfloat16(lambda x: x @ jnp.ones(1) + 0.001)
        >>> round(float(layer(jnp.array([1.001]))), 4)
        1.001
    """
    if isinstance(fn, Model):
        return _as_model(in_bfloat16, fn)

    def narrowed(*args: Any) -> Any:
        jaxpr, structure = trace(fn, *args)
        program = Program.of(jaxpr)
        products = [step for step in program.steps if step.name in _PRODUCTS or step.bodies]
        earlier = program.leading_to(value for step in products for value in step.inputs)
        # Logits in bfloat16 would tie, and hide the progress of a search.
        last = {step for step in products if step.name == "dot_general"}.difference(earlier)
        rules = RuleSet(functools.partial(_in_bfloat16, last), carry=_as_traced)
        return jax.tree.unflatten(structure, call(program, jax.tree.leaves(args), rules))

    return cast(F, narrowed)


def in_float32(model: Model, dtype: Any) -> Model:
    """The same weights and steps, with no rounding to half precision. `dtype` is the input's."""
    return model.wrapped(_widened, jnp.dtype(dtype).name)


def _as_model(transform: Callable[..., Any], model: Model, *options: Any) -> Any:
    flags = {"output": model.output, "nearby_points": model.nearby_points}
    return model.wrapped(_transformed, transform, options, **flags)


def _transformed(params: tuple[Model, Any, Any], x: Array, key: PRNGKeyArray | None = None) -> Any:
    model, transform, options = params
    return transform(lambda x: model.raw(x, key), *options)(x)


def _hides_backward_pass(step: Step) -> bool:
    return compat.has_users_derivative(step.eqn) and not is_declared(step.eqn)


def _in_both_passes(rule: Rule, step: Step, values: Values) -> list[Any]:
    """Apply a rule within a step, and within the backward pass that the step has without it."""
    rules = RuleSet(rule, compat.has_custom_derivative)

    def forward(primals: list[Any]) -> Any:
        def run(inputs: list[Any]) -> list[Any]:  # A custom derivative has none for its closure.
            pairs = zip(inputs, primals, strict=True)
            return step.bind([x if p.perturbed else lax.stop_gradient(x) for x, p in pairs])

        return rewritten(functools.partial(jax.vjp, run), rules)([p.value for p in primals])

    def backward(pull: Any, given: list[Any]) -> Any:
        dense = [np.zeros(c.shape, c.dtype) if isinstance(c, SymbolicZero) else c for c in given]
        return rewritten(lambda pull, cotangents: pull(cotangents), rules)(pull, dense)

    both = jax.custom_vjp(rewritten(step.bind, rules))
    both.defvjp(forward, backward, symbolic_zeros=True)
    return both(values.read(step.inputs))


def _in_bfloat16(last: set[Step], step: Step, values: Values) -> list[Any] | None:
    if step.bodies:
        return None
    varying = [value for value in step.inputs if value.varies and value.is_float]
    if varying and all(v.aval.dtype == jnp.float32 for v in step.inputs if v.is_float):
        if step.name in _PRODUCTS and all(value.is_float for value in step.inputs):
            result = jnp.dtype(jnp.float32 if step in last else jnp.bfloat16)
            operands = [jnp.asarray(array, jnp.bfloat16) for array in values.read(step.inputs)]
            return step.bind(operands, precision=None, preferred_element_type=result)
        narrow = all(jnp.result_type(values[value]) == jnp.bfloat16 for value in varying)
        is_square = step.name == "mul" and step.inputs[0] is step.inputs[1]
        if narrow and step.name in _ARITHMETIC + _CHOICES + _MOVES and not is_square:
            return step.bind([_as_bfloat16(value, values[value]) for value in step.inputs])
        for name in ("relu", "relu6"):
            if narrow and compat.calls(step.eqn, name):
                return [getattr(jax.nn, name)(*values.read(step.inputs))]
    return step.bind([_as_traced(value, values[value]) for value in step.inputs])


def _as_bfloat16(value: Value, array: Any) -> Any:
    if value.varies or not value.is_float:
        return array
    largest = float(jnp.finfo(jnp.bfloat16).max)  # An attention mask's lowest float32 stays finite.
    return jnp.where(jnp.isinf(array), array, jnp.clip(array, -largest, largest)).astype("bfloat16")


def _widened(params: tuple[Model, str], x: Array, key: PRNGKeyArray | None = None) -> Array:
    model, dtype = params
    rules = RuleSet(_in_float32, compat.calls, _as_float32)
    return rewritten(lambda x: model(x.astype(dtype), key), rules)(x)


def _in_float32(step: Step, values: Values) -> list[Any] | None:
    if step.bodies:
        return None
    if step.name in _NEED_THEIR_DTYPES or any(core.jaxprs_in_params(step.params)):
        return step.bind([_as_traced(value, values[value]) for value in step.inputs])
    dtypes = {k: jnp.dtype(jnp.float32) for k, v in step.params.items() if _is_half(v)}
    return step.bind([_as_float32(value, values[value]) for value in step.inputs], **dtypes)


def _as_float32(value: Value, array: Any) -> Any:
    return jnp.asarray(array, jnp.float32) if _is_half(value.aval.dtype) else array


def _as_traced(value: Value, array: Any) -> Any:
    return jnp.asarray(array, value.aval.dtype) if value.is_float else array


def _is_half(value: Any) -> bool:
    return isinstance(value, jnp.dtype) and value in HALF_PRECISION
