"""The largest or the smallest of several values that vary, as in max-pooling."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxrobust.certificates.ranges import UNDERFLOW, Range, Relaxation, by_sign, relative_error
from jaxrobust.program import Step, Value
from jaxrobust.transforms.windows import Window


def is_extreme(step: Step) -> bool:
    """Whether `Extreme` can bound a step."""
    output = step.outputs[0].aval
    if step.name in ("max", "min"):
        return all(value.varies and value.aval.shape == output.shape for value in step.inputs)
    if step.name in ("reduce_window_max", "reduce_window_min"):
        return {*step.params["base_dilation"], *step.params["window_dilation"]} == {1}
    return step.name in ("reduce_max", "reduce_min")


@dataclass(frozen=True, eq=False)
class Extreme:
    """A maximum, or a minimum as minus the maximum of the negatives."""

    step: Step

    @property
    def inputs(self) -> list[Value]:
        """Its operands."""
        return self.step.inputs

    @property
    def output(self) -> Value:
        """Its result."""
        return self.step.outputs[0]

    def forward(self, ranges: Sequence[Range]) -> Range:
        """It is monotone, and does not round."""
        ends = zip(*ranges, strict=True)
        return Range(*(self._sign * self._candidates(end, -jnp.inf).max(0) for end in ends))

    def relax(self, ranges: Sequence[Range]) -> Relaxation:
        """It is at least its likeliest candidate, and at most that or the others' highest bound."""
        ends = [self._candidates(end, -jnp.inf) for end in zip(*ranges, strict=True)]
        every = Range(*ends) if self._sign > 0 else Range(ends[1], ends[0], ends[2])
        likeliest = jnp.argmax(every.low + every.high, axis=0)
        is_chosen = jax.nn.one_hot(likeliest, len(every.low), axis=0) > 0
        chosen = Range(*(jnp.where(is_chosen, end, 0).sum(0) for end in every))
        rival = jnp.maximum(jnp.where(is_chosen, -jnp.inf, every.high).max(0), chosen.low)
        centre = every.centre.max(0)
        slope = jnp.clip((chosen.high - rival) / jnp.maximum(chosen.width, UNDERFLOW), 0, 1)
        at_low, at_high = (
            jnp.maximum(end, rival) - centre - slope * (end - chosen.centre)
            for end in (chosen.low, chosen.high)
        )
        size = chosen.magnitude + jnp.abs(rival)
        error = 2 * relative_error(len(every.low)) * size + UNDERFLOW
        above = jnp.maximum(jnp.maximum(at_low, at_high), 0) + error
        below = centre - chosen.centre + error
        centres = [each.centre for each in ranges]
        transpose = jax.vjp(lambda *arrays: self._candidates(arrays, 0), *centres)[1]

        def pull(direction: Array, _: Array | None) -> tuple[Sequence[Array], Array]:
            signed = self._sign * direction
            share = jnp.where(signed > 0, slope * signed, signed)
            return transpose(jnp.where(is_chosen, share, 0)), by_sign(signed, above, below)

        return Relaxation(pull)

    def unstable(self, given: Range) -> Array:
        """All but those that are constant, as behind a ReLU that is off."""
        return given.width > 4 * UNDERFLOW

    @property
    def _sign(self) -> int:
        return 1 if self.step.name.endswith("max") else -1

    def _candidates(self, arrays: Sequence[Array], fill: float) -> Array:
        """What each output is the maximum of, along a new first axis. `fill` is for padding."""
        params = self.step.params
        signed = [self._sign * array for array in arrays]
        if "window_dimensions" in params:
            window = Window(
                params["window_dimensions"], params["window_strides"], params["padding"]
            )
            return jnp.stack(window.taps(signed[0], fill))
        if "axes" in params:
            moved = jnp.moveaxis(signed[0], params["axes"], range(len(params["axes"])))
            return moved.reshape(-1, *self.output.aval.shape)
        return jnp.stack(signed)
