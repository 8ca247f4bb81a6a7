"""Softened derivatives for ReLU, max, clip and max-pool, found in any model's jaxpr.

The forward pass stays exact. Only the derivative changes, so that a unit that is just off, or an
entry that just lost a pool, still tells the search that it is about to matter.

A kink's derivative becomes 1/2 + u / (2 (1 + |u|)), where u is the distance from the kink over
the temperature times that distance's RMS in the layer. At a temperature of zero it is exact.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxrobust.arrays import widen
from jaxrobust.models.context import first_row
from jaxrobust.models.model import Model
from jaxrobust.program import Program, RuleSet, Step, Value, Values, compat, rewritten
from jaxrobust.program.interpreter import trace
from jaxrobust.transforms.bpda import with_derivative
from jaxrobust.transforms.pooling import channels_last, pooling_window
from jaxrobust.transforms.survey import survey
from jaxrobust.transforms.windows import Window

_HUGE = 1e15
"""Distances are capped, since a maximum with minus infinity is common."""
_WITH_KINKS = ("reduce_max", "reduce_window_max", "clamp")
_USUAL_TEMPERATURE = 0.03
_HERE = Path(__file__).as_posix()


def current_temperature() -> Array:
    """That of the attack, within a smoothed model. Elsewhere it is that of the middle of a run."""
    return declared_temperature(jnp.float32(_USUAL_TEMPERATURE))


@jax.custom_jvp
def declared_temperature(usual: Array) -> Array:
    """Its argument. `at_temperature` finds it by this name."""
    return usual


declared_temperature.defjvp(lambda primals, tangents: (declared_temperature(*primals), tangents[0]))


def at_temperature(temperature: Array, step: Step, values: Values) -> list[Array] | None:
    """The rule that gives `current_temperature` a value."""
    if compat.calls(step.eqn, "declared_temperature", within=_HERE):
        return [jnp.asarray(temperature, jnp.float32)]
    return None


def smoothed(fn: Callable[..., Array], temperature: Array) -> Callable[..., Array]:
    """`fn` with softened derivatives. Give it one example, so that no RMS mixes rows."""
    # JAX's own ReLUs are opened. A derivative that the user defined stays.
    soften = functools.partial(_soften, temperature)
    return rewritten(fn, RuleSet(soften, _is_relu))


def can_be_smoothed(model: Model, x: Any) -> bool:
    """Whether a model takes one row, and can be vmapped, which a hidden callback may prevent."""
    if model.on_host:
        return False

    def one(row: Array) -> Array:
        key = jax.random.key(0, impl="threefry2x32")
        return model(row, key, context=first_row(model.context))

    row = np.zeros((1, *x.shape[1:]), x.dtype)
    try:
        jax.eval_shape(one, row)
        if survey(model, x).has_callback:
            jax.eval_shape(jax.vmap(smoothed(one, jnp.float32(0))), row[None])
    except (NotImplementedError, TypeError, ValueError):
        return False
    return True


def has_kinks(model: Model, x: Any) -> bool:
    """Whether smoothing would change the model's gradient."""
    jaxpr, _ = trace(lambda x: model(x, jax.random.key(0, impl="threefry2x32")), x)
    bodies = Program.of(jaxpr, _is_relu).programs()
    steps = (step for body in bodies for step in body.leading_to(body.outputs, _differentiated))
    return any(step.varies and (step.name in _WITH_KINKS or _kink(step)) for step in steps)


def _is_relu(eqn: Any) -> bool:
    return compat.calls(eqn, "relu", "relu6")


def _differentiated(step: Step) -> list[Value]:
    return [] if step.name == "stop_gradient" else step.inputs


def _soften(temperature: Array, step: Step, values: Values) -> list[Array] | None:
    if (given := at_temperature(temperature, step, values)) is not None:
        return given
    inputs = values.read(step.inputs)
    if step.name == "pure_callback":  # Rows are smoothed under vmap, which it does not expect.
        return step.bind(inputs, vmap_method="sequential")
    if not any(value.is_float and value.aval.size > 1 for value in step.outputs):
        return None
    if step.name == "reduce_max":
        return [_soft_maximum(temperature, inputs[0], tuple(step.params["axes"]))]
    if step.name == "reduce_window_max" and (window := pooling_window(step)):
        return [channels_last(window, functools.partial(_soft_pool, temperature), *inputs)]
    if step.name == "clamp":
        low, x, high = inputs
        raised = _blend(temperature, lax.stop_gradient(jnp.maximum(x, low)), x, low, x, low)
        kink = [high, raised, raised, high]
    elif not (kink := values.read(_kink(step))):
        return None
    return [_blend(temperature, step.bind(lax.stop_gradient(inputs))[0], *kink)]


def _kink(step: Step) -> list[Value]:
    """If a step gives `on` where `greater > lesser` and `off` elsewhere, those four values."""
    match step.name, step.inputs:
        case "max", [a, b]:
            return [a, b, a, b]
        case "min", [a, b]:
            return [b, a, a, b]
        case "select_n", [mask, off, on] if {on, off}.intersection(_compared(mask)):
            return [*_compared(mask), on, off]  # where(x > 0, x, ...)
        case "mul", [a, b] if a in _compared(b) or b in _compared(a):
            x, mask = (a, b) if a in _compared(b) else (b, a)
            return [*_compared(mask), x, Value(x.aval, constant=0.0)]  # x * (x > 0)
    return []


def _compared(mask: Value) -> list[Value]:
    """The greater and the lesser side of the comparison that a mask comes from, if it does."""
    if (step := mask.producer) is None:
        return []
    if step.name == "convert_element_type":
        return _compared(step.inputs[0])
    order = {"gt": 1, "ge": 1, "lt": -1, "le": -1}.get(step.name)
    return step.inputs[::order] if order and step.inputs[0].is_float else []


def _blend(temperature: Array, exact: Array, greater: Any, lesser: Any, on: Any, off: Any) -> Array:
    distance = _finite(lax.stop_gradient(greater - lesser))
    share = 0.5 + 0.5 * distance / (jnp.abs(distance) + _width(temperature, distance))
    share = share.astype(exact.dtype)
    return with_derivative(exact, share * on + (1 - share) * off)


def _soft_maximum(temperature: Array, x: Array, axes: tuple[int, ...]) -> Array:
    frozen = lax.stop_gradient(x)
    top = jnp.max(frozen, axes, keepdims=True)
    weights = _closeness(top, frozen, _width(temperature, _finite(top)))
    weights = (weights / jnp.sum(weights, axes, keepdims=True)).astype(x.dtype)
    return with_derivative(jnp.squeeze(top, axes), jnp.sum(weights * x, axes))


def _soft_pool(temperature: Array, window: Window, x: Array) -> Array:
    return jax.custom_gradient(functools.partial(_pool_and_backward, window))(temperature, x)


def _pool_and_backward(window: Window, temperature: Array, x: Array) -> tuple[Array, Any]:
    """The backward pass that JAX would derive from the taps is slow."""
    taps = jnp.stack(window.taps(x, -jnp.inf))
    top = taps.max(0)
    weights = _closeness(top, taps, _width(temperature, _finite(top)))

    def backward(out: Array) -> tuple[None, Array]:
        shares = (weights * (out / weights.sum(0))).astype(x.dtype)
        return None, window.scatter(list(shares), x.shape)

    return top, backward


def _width(temperature: Array, values: Array) -> Array:
    flat = values.ravel()
    rms = jnp.sqrt(flat @ flat / flat.size)
    return (temperature * rms).astype(values.dtype) + jnp.finfo(values.dtype).tiny


def _finite(values: Array) -> Array:
    return jnp.clip(widen(values), -_HUGE, _HUGE)


def _closeness(top: Array, values: Array, width: Array) -> Array:
    """1 for the winner, and falling as a kink's derivative does for the others."""
    return width / (width + (_finite(top) - _finite(values)))
