"""What identifies a run: digests of its parts, its key, and what it ran on."""

import contextlib
import functools
import platform
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.extend import core
from jaxtyping import PRNGKeyArray

from jaxrobust.arrays import batch_shapes, widen
from jaxrobust.core.problem import Problem
from jaxrobust.models.model import Model
from jaxrobust.objectives.goals import read_goal
from jaxrobust.objectives.losses import BUILT_IN
from jaxrobust.objectives.rule import Aim
from jaxrobust.program import compat
from jaxrobust.program.interpreter import equations, trace
from jaxrobust.reports.parts import Inputs, Provenance
from jaxrobust.storage.copies import private
from jaxrobust.storage.tensors import digest
from jaxrobust.threats.base import Threat

_ROWS = 2
"""The batch that programs are digested on. Stored digests were made with this size."""
_ADDRESS = re.compile(r"0x[0-9a-f]{6,}|\bid=\d+")
_OF_OUTPUTS_AND_LABELS = ("loss", "success", "metric")
"""The fields of a goal or an attack that hold a function of `(outputs, y)`."""


def fingerprint(
    model: Any,
    threat: Threat,
    x: Any,
    aim: Aim,
    settings: Mapping[str, Any],
    context: Any = None,
    limits: Mapping[str, Any] | None = None,
    surrogate: Model | None = None,
) -> dict[str, str]:
    """A digest of each part of a run, and of each setting, under the name that a refusal gives.

    A user's loss, success rule or metric is known by what it traces to, on the outputs of `model`
    or else of `surrogate`. Any other function is known by its name.
    """
    is_model = isinstance(model, Model)
    weights, program = model_digests(model, x, context) if is_model else (digest(None),) * 2
    scorer = model if is_model else surrogate
    describer = _Describer(scorer, settings.get("goal"), x, aim, context)
    each = {f"settings ({name})": describer.of(value) for name, value in settings.items()}
    groups = [repr(threat.one_hot)] if threat.one_hot else []
    return {
        "weights": weights,
        "program": program,
        "data": digest((x, aim, _with_names(context))),
        "threat": digest((threat.name, threat, threat.levels, groups, _with_names(limits))),
    } | each


def of_problem(problem: Problem, settings: Mapping[str, Any]) -> dict[str, str]:
    """`fingerprint`, for a white-box run."""
    shared = {name: getattr(problem, name) for name in ("key", "goal", "draws", "search_model")}
    rows, settings = problem.rows, {**settings, **shared, "row_ids": problem.rows.ids}
    settings["fast_gradient"] = problem.placement.fast_gradient
    settings["version of jaxrobust"] = metadata.version("jaxrobust")
    own = rows.context, rows.limits
    return fingerprint(problem.model, problem.threat, rows.x, rows.aim, settings, *own)


def model_digests(model: Model, x: Any, context: Any = None) -> tuple[str, str]:
    """Those of the arrays that a model holds or closes over, and of its jaxpr and derivatives."""
    example = *batch_shapes((x, context), _ROWS), jax.random.key(0)
    apply = functools.partial(_outputs, model)
    return _traced_digests(apply, example, model.weights, has_derivative=not model.on_host)


def _outputs(model: Model, x: Any, context: Any, key: PRNGKeyArray) -> jax.Array:
    return model.given(context)(x, key)


def _traced_digests(
    fn: Callable[..., Any], example: Sequence[Any], weights: Any = (), has_derivative: bool = True
) -> tuple[str, str]:
    # A new function, since JAX would give an old one the trace that it had before.
    closed = trace(lambda *arguments: fn(*arguments), *example)[0]
    held = [weights, compat.open_jaxpr(closed)[1]]
    for eqn in equations(closed):
        held += [v.val for v in eqn.invars if isinstance(v, core.Literal) and v.aval.shape]
        held += [
            compat.open_jaxpr(p)[1] for p in jax.tree.leaves(eqn.params) if hasattr(p, "consts")
        ]
    arrays = (leaf if eqx.is_array(leaf) else np.asarray(leaf) for leaf in jax.tree.leaves(held))
    distinct = {id(array): array for array in list(arrays)}.values()
    programs = [closed]
    if has_derivative and any(compat.has_users_derivative(eqn) for eqn in equations(closed)):
        gradient = jax.grad(lambda *arguments: fn(*arguments).sum())
        with contextlib.suppress(TypeError, ValueError, NotImplementedError):
            programs.append(trace(gradient, *example)[0])
    contents = list(dict.fromkeys(map(digest, distinct)))
    return digest(contents), digest([_ADDRESS.sub("", str(program)) for program in programs])


def record(
    digests: Mapping[str, str], key: PRNGKeyArray, draws: int, devices: Sequence[jax.Device]
) -> Provenance:
    """What a report says of the run that made it."""
    versions = {name: metadata.version(name) for name in ("jaxrobust", "jax", "jaxlib", "numpy")}
    return Provenance(
        key=tuple(np.asarray(jax.random.key_data(key)).tolist()),
        key_type=str(jax.random.key_impl(key)),
        draws=draws,
        matmul_precision=str(jax.config.values["jax_default_matmul_precision"] or "default"),
        versions=versions | {"python": platform.python_version()},
        devices=tuple(f"{device.device_kind} ({device.platform})" for device in devices),
        fingerprint=summarised(digests),
    )


def summarised(digests: Mapping[str, str]) -> dict[str, str]:
    """A fingerprint as a report has it, with one digest for all the settings."""
    parts = {name: sha for name, sha in digests.items() if not name.startswith("settings")}
    settings = digest([sha for name, sha in digests.items() if name not in parts])
    return parts | {"settings": settings}


def snapshot(
    x: np.ndarray,
    aim: Aim,
    ids: Any,
    threat: Threat,
    context: Any = None,
    limits: Mapping[str, Any] | None = None,
) -> Inputs:
    """The rows as they are now, whatever later happens to the arrays that they came from."""
    given: Any = x, aim.y, aim.target, ids, threat.mask, context, dict(limits or {})
    return Inputs(*private(given))


def _with_names(tree: Any) -> list[tuple[str, Any]]:
    """`digest` sees only leaves, so their places are made leaves too."""
    return [(jax.tree_util.keystr(path), leaf) for path, leaf in jax.tree.leaves_with_path(tree)]


@dataclass(frozen=True)
class _Describer:
    """Digests a run's settings. It holds what their models and losses are traced on."""

    model: Model | None
    goal: Any
    x: Any
    aim: Aim
    context: Any

    def of(self, value: Any) -> str:
        if isinstance(value, Model):
            return digest(model_digests(value, self.x, self.context))
        if isinstance(value, eqx.Module):
            return digest([type(value).__name__, self.of(vars(value))])
        if isinstance(value, Mapping):
            return digest([self._of_field(name, value[name]) for name in sorted(value)])
        if isinstance(value, list | tuple):
            return digest([self.of(item) for item in value])
        if isinstance(value, functools.partial):
            return self.of(value.func)
        if callable(value):
            return digest(getattr(value, "__qualname__", type(value).__name__))
        return digest(value)

    def _of_field(self, name: str, value: Any) -> str:
        parts = [digest(name), self.of(value)]
        if name in _OF_OUTPUTS_AND_LABELS and callable(value) and value not in BUILT_IN.values():
            parts += self._traces(value)
        return digest(parts)

    def _traces(self, fn: Callable[..., Any]) -> list[str]:
        """A goal passes the outputs or its logits, and an attack may pass a target too."""
        if self.model is None:
            return []
        x, context, y = batch_shapes((self.x, self.context, self.aim.y), _ROWS)
        apply = functools.partial(_outputs, self.model)
        outputs = jax.eval_shape(lambda *a: widen(apply(*a)), x, context, jax.random.key(0))
        logits = jax.eval_shape(lambda outputs: read_goal(self.goal).logits(outputs), outputs)
        target = jax.ShapeDtypeStruct((2,), np.int32)
        digests: list[str] = []
        for example in ((outputs, y), (logits, y), (logits, y, target)):
            with contextlib.suppress(Exception):  # It is not called in this way.
                digests += _traced_digests(fn, example)
        return digests
