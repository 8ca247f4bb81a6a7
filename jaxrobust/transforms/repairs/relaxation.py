"""Running a program with its exact values, and with surrogate derivatives at chosen sites."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxrobust.arrays import where_rows, widen
from jaxrobust.program import compat
from jaxrobust.program.interpreter import descend, is_container
from jaxrobust.transforms.repairs import surrogates
from jaxrobust.transforms.repairs.program import Program, Step, is_float
from jaxrobust.transforms.repairs.shadows import as_float, follow, with_derivative
from jaxrobust.transforms.repairs.sites import COMPARISONS, Site, site_of, softmax_of

_UNROLLED = 32
"""How many rounds of a `while_loop` are differentiated. Any later ones count as the identity."""
_LONGEST_SOFT_SORT = 32


class Bypass(NamedTuple):
    """A whole stage, between two values, whose derivative is that of `slope * start + offset`."""

    start: int
    end: int
    slope: Any
    offset: Any


class Relaxation(NamedTuple):
    """How far each site is relaxed, from 0 to 1, and how wide the surrogates are."""

    gates: Mapping[Site, Any]
    soften: surrogates.Softener

    def run(
        self, program: Program, inputs: Sequence[Any], bypass: Bypass | None = None
    ) -> dict[int, Any]:
        """Every value of the program, by number."""
        run = _Run(
            self, program, program.constants | dict(zip(program.inputs, inputs, strict=True))
        )
        values, entered = run.values, None
        for step in program.steps:
            if bypass and entered is None and bypass.start in values:
                entered = values[bypass.start]
                values[bypass.start] = lax.stop_gradient(entered)
            inside = bypass and entered is not None and bypass.end not in values
            results = run.relaxed(step) if step.on_path and not inside else run.plain(step)
            values.update(zip(step.outputs, results, strict=True))
            if bypass and bypass.end in step.outputs:
                smooth = bypass.slope * entered + bypass.offset
                values[bypass.end] = with_derivative(values[bypass.end], smooth)
        return values


class _Run:
    def __init__(self, relaxation: Relaxation, program: Program, values: dict[int, Any]) -> None:
        self.relaxation, self.program, self.values = relaxation, program, values
        self.soften = relaxation.soften
        self.shadows: dict[int, Array] = {}

    def plain(self, step: Step) -> list[Any]:
        return compat.bind(step.eqn, [self.values[number] for number in step.inputs])

    def relaxed(self, step: Step) -> list[Any]:
        inputs = [self.values[number] for number in step.inputs]
        shadows = [self.shadows.get(number) for number in step.inputs]
        site = site_of(self.program, step)
        gate = None if site is None else self.relaxation.gates.get(site)
        if site is not None and gate is not None and site.kind in ("while_loop", "callback"):
            exact = compat.bind(step.eqn, [_frozen(value) for value in inputs])
            smooth = self.unrolled(step, inputs) if step.name == "while" else self.alike(step)
            return list(map(self.joined, step.outputs, exact, smooth))
        if is_container(step.eqn) and step.name not in ("while", "searchsorted"):
            return descend(step.eqn, inputs, lambda jaxpr, values: self.inner(step, jaxpr, values))
        first, *others = self.plain(step)
        soft = None if gate is None else self.surrogate(step, inputs, shadows, first)
        if gate is not None and soft is not None:
            soft = gate * soft + (1 - gate) * jnp.nan_to_num(widen(first))
        elif any(shadow is not None for shadow in shadows):
            soft = follow(step, inputs, shadows, first, self.soften)
        return [self.joined(step.outputs[0], first, soft), *others]

    def joined(self, number: int, exact: Any, smooth: Array | None) -> Any:
        """Give a float the derivative of `smooth`, and anything else a shadow that has it."""
        if smooth is None:
            return exact
        if is_float(self.program.avals[number]):
            return with_derivative(exact, smooth)
        self.shadows[number] = with_derivative(exact, smooth)
        return exact

    def inner(self, step: Step, jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
        body = step.body(jaxpr)
        values = self.relaxation.run(body, inputs)
        return [values[number] for number in body.outputs]

    def surrogate(self, step: Step, inputs: list[Any], shadows: list[Any], exact: Any) -> Any:
        name, x, params = step.name, inputs[0], step.eqn.params
        if name in ("round", "floor", "ceil", "convert_element_type", "stop_gradient"):
            return widen(x)
        if name == "rem":  # So that x - x % step has the derivative of x.
            return widen(jnp.zeros_like(exact))
        if name == "sign":
            return 2 * self.soften.step(x) - 1
        if name in COMPARISONS:
            return self.soften.step(x - inputs[1] if name in ("gt", "ge") else inputs[1] - x)
        if name in ("eq", "ne"):
            equal = self.soften.bump(x - inputs[1])
            return equal if name == "eq" else 1 - equal
        if name in ("logistic", "tanh", "erf"):
            return self.soften.squash(name, x, exact)
        if softmax := softmax_of(self.program, step):
            return surrogates.cooled_softmax(self.values[softmax[0]], softmax[1])
        if name in ("argmax", "argmin"):
            weights = self.choice(step)
            return weights @ jnp.arange(weights.shape[-1], dtype=weights.dtype)
        if name.startswith("scatter"):
            return self.scattered(step, exact)
        if name == "sort" and x.shape[params["dimension"]] <= _LONGEST_SOFT_SORT:
            return self.soften.ranks(x, exact, params["dimension"])
        if name == "searchsorted":
            return surrogates.bin_position(x, inputs[1] if shadows[1] is None else shadows[1])
        if name == "gather" and shadows[1] is not None:
            return self.looked_up(step, x, inputs[1], shadows[1], exact)
        return None

    def choice(self, chooser: Step) -> Array:
        scores = self.values[chooser.inputs[0]] * (1 if chooser.name == "argmax" else -1)
        return self.soften.choice(scores, chooser.eqn.params["axes"][0])

    def scattered(self, step: Step, exact: Array) -> Array | None:
        """The chosen entries, or a mask of them, put back in place: a soft step at the last one."""
        chooser = self.program.chooser(step.inputs[1])
        if chooser is None or chooser.name == "argmin" or step.varies[0]:
            return None
        x = self.values[chooser.inputs[0]]
        if chooser.name == "top_k":
            last = jnp.min(
                self.values[chooser.outputs[0]], chooser.eqn.params.get("axis", -1), keepdims=True
            )
        else:
            last = jnp.max(x, chooser.eqn.params["axes"], keepdims=True)
        mask = with_derivative(x >= last, self.soften.step(x - last))
        background = self.values[step.inputs[0]]
        if step.varies[2]:
            return (mask * x).reshape(exact.shape)
        lift = jnp.mean(as_float(self.values[step.inputs[2]])) - jnp.mean(as_float(background))
        return as_float(background) + lift * mask.reshape(exact.shape)

    def looked_up(self, step: Step, table: Array, index: Array, shadow: Array, exact: Any) -> Array:
        """The entry, plus the table's slope along each index times that index's shadow."""
        chooser = self.program.chooser(step.inputs[1])
        if chooser is not None and chooser.name != "top_k":  # A codebook's rows have no order.
            weights = self.choice(chooser)
            if (
                weights.shape[-1] == len(table)
                and weights[..., 0].size * table[0].size == exact.size
            ):
                return jnp.tensordot(weights, widen(table), 1).reshape(exact.shape)
        layout, smooth = step.eqn.params["dimension_numbers"], widen(exact)
        for part, axis in enumerate(layout.start_index_map):

            def look_up(moved: Array, part: int = part) -> Array:
                return compat.bind(
                    step.eqn, [table, index.at[..., part].set(moved.astype(index.dtype))]
                )[0]

            slope = self.soften.table_slope(look_up, index[..., part], jnp.shape(table)[axis])
            offset = shadow[..., part] - as_float(index[..., part])
            smooth += slope * jnp.expand_dims(offset, layout.offset_dims)
        return smooth

    def alike(self, step: Step) -> list[Array | None]:
        """For each result of a callback, the first varying argument of the same size."""
        found = [
            self.values[n] if is_float(self.program.avals[n]) else self.shadows.get(n)
            for n in itertools.compress(step.inputs, step.varies)
        ]
        given = [value for value in found if value is not None]
        return [
            next((v.reshape(out.aval.shape) for v in given if v.size == out.aval.size), None)
            for out in step.eqn.outvars
        ]

    def unrolled(self, step: Step, inputs: list[Any]) -> list[Array | None]:
        """A `while_loop` as a scan, which can be differentiated."""
        params = step.eqn.params
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

        def body(carry: list[Any]) -> list[Any]:
            return self.inner(step, params["body_jaxpr"], [*inputs[first:second], *carry])

        def once(carry: list[Any], _: None) -> tuple[list[Any], None]:
            asked = [_frozen(value) for value in (*inputs[:first], *carry)]
            (going,) = self.inner(step, params["cond_jaxpr"], asked)
            if jnp.ndim(going):  # It was vmapped.
                return where_rows(going, body(carry), carry), None
            return lax.cond(going, body, lambda same: same, carry), None

        carry = lax.scan(once, [jnp.asarray(value) for value in inputs[second:]], length=_UNROLLED)[
            0
        ]
        return [value if is_float(value) else None for value in carry]


def _frozen(value: Any) -> Any:
    return lax.stop_gradient(value) if is_float(value) else value
