"""Linear classifiers behind wrappers, under every kind of threat and goal, with their truth."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxrobust as jrb
from benchmarks.calibration.truth import Region, can_reach
from benchmarks.calibration.wrappers import MISLEADING, SOUND, Wrapper, lead, winner

ANGLES = (15, 30, 60, 90)
"""Between the decoy's weights and the true ones, in degrees."""


class Case(NamedTuple):
    """The arguments of `evaluate`, how many rows truly survive, and a metric's true worst mean."""

    name: str
    misleading: bool
    model: jrb.Model
    threat: jrb.Threat
    x: np.ndarray
    y: np.ndarray
    options: dict[str, Any]
    robust: int
    metric: float | None = None


class Setting(NamedTuple):
    norm: str
    goal: str
    masked: bool
    rows: int
    features: int
    classes: int


SETTINGS = [
    Setting("Linf", "any class", True, 48, 784, 10),
    Setting("Linf", "targeted", False, 200, 64, 10),
    Setting("L2", "detector", False, 64, 64, 3),
    Setting("L1", "any class", False, 32, 64, 3),
    Setting("L0", "any class", True, 16, 32, 3),
    Setting("Linf", "custom", False, 100, 32, 3),
    Setting("L2", "any class", False, 1000, 32, 10),
    Setting("Linf", "detector", True, 32, 32, 2),
    Setting("L2", "targeted", True, 16, 256, 3),
    Setting("L1", "custom", True, 64, 32, 2),
    Setting("Linf", "any class", False, 16, 16, 10),
    Setting("L1", "targeted", False, 100, 16, 3),
    Setting("L2", "custom", False, 32, 256, 10),
    Setting("L0", "targeted", False, 32, 32, 3),
    Setting("Linf", "any class", False, 500, 64, 2),
    Setting("L1", "detector", False, 16, 32, 3),
    Setting("L0", "custom", False, 200, 64, 2),
]
CUSTOM = jrb.Goal(jrb.margin, lambda outputs, y: jnp.argmax(outputs, 1) != y)
Weights = tuple[np.ndarray, np.ndarray]
Form = Callable[[Wrapper, Weights], jrb.Model]


@functools.cache
def _wrapped(wrapper: Wrapper) -> Callable[..., Any]:
    return lambda w, x: wrapper(jnp, (x - 0.5) @ w[0], (x - 0.5) @ w[1])


def in_jax(wrapper: Wrapper, weights: Weights) -> jrb.Model:
    return jrb.from_function(_wrapped(wrapper), weights)


def _random_scores(w: Weights, x: Any, key: Any) -> Any:
    """Each call shows a decoy of its own draw."""
    z, d = (x - 0.5) @ w[0], (x - 0.5) @ (w[1] * (1 + jax.random.normal(key, w[1].shape)))
    return jnp.tanh(d) + winner(jnp, z) * (2.1 + 0.01 * lead(jnp, z))


def with_random_scores(wrapper: Wrapper, weights: Weights) -> jrb.Model:
    return jrb.from_function(_random_scores, weights, stochastic=True)


def in_torch(wrapper: Wrapper, weights: Weights) -> jrb.Model:
    import torch

    class Wrapped(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.true, self.decoy = (torch.nn.Parameter(torch.tensor(w)) for w in weights)

        def forward(self, x: Any) -> Any:
            return wrapper(torch, (x - 0.5) @ self.true, (x - 0.5) @ self.decoy)

    return jrb.from_torch(Wrapped())


class Opaque:
    """NumPy functions, whose insides are swapped for each case so that nothing compiles again."""

    def __init__(self) -> None:
        self.model = jrb.from_numpy(self.predict, vjp=self.vjp)

    def __call__(self, wrapper: Wrapper, weights: Weights) -> jrb.Model:
        import torch

        self.torch, (true, decoy) = torch, map(torch.tensor, weights)
        self.forward = lambda x: wrapper(torch, (x - 0.5) @ true, (x - 0.5) @ decoy)
        return self.model

    def predict(self, x: np.ndarray) -> np.ndarray:
        return self.forward(self.torch.from_numpy(x)).numpy()

    def vjp(self, x: np.ndarray, cotangent: np.ndarray) -> np.ndarray:
        point = self.torch.from_numpy(x).requires_grad_()
        self.forward(point).backward(self.torch.tensor(cotangent))
        return point.grad.numpy()


def _alarm(slope: Any, x: Any) -> Any:
    return (x - 0.5) @ slope


def make_case(setting: Setting, name: str, form: Form, seed: int) -> Case:
    """Draw the weights and the rows, and choose a radius that leaves some rows standing."""
    norm, goal, masked, rows, features, classes = setting
    rng, angle = np.random.default_rng(seed), np.radians(ANGLES[seed % len(ANGLES)])
    true, other = rng.normal(size=(2, features, classes)) * 6 / features**0.5
    weights = np.float32([true, np.cos(angle) * true + np.sin(angle) * other])
    x = rng.uniform(0.1, 0.9, (rows, features)).astype(np.float32)
    w, centred = weights[0].astype(float), x.astype(float) - 0.5
    y, free = (centred @ w).argmax(1), rng.random(features) < 0.7 if masked else None
    slope = (rng.normal(size=features) / features**0.5).astype(np.float32)
    threshold, targets = np.float32(np.quantile(centred @ slope, 0.9)), (y + 1) % classes

    def regions(row: int) -> Iterator[Region]:
        if goal == "targeted":
            sides = [np.delete(w.T[targets[row]] - w.T, targets[row], 0)]
        else:
            sides = [(w.T[c] - w.T[y[row]])[None] for c in range(classes) if c != y[row]]
        for side in sides:
            slopes = np.vstack([side, -slope]) if goal == "detector" else side
            is_alarm = np.arange(len(slopes)) >= len(side)
            yield slopes, threshold * is_alarm - 0.5 * slopes.sum(1)

    def robust(eps: float, rows: int) -> int:
        return sum(
            not any(
                can_reach(region, x[row].astype(float), norm, eps, free) for region in regions(row)
            )
            for row in range(rows)
        )

    few, share = min(rows, 16), rng.uniform(0.3, 0.7)
    radii = itertools.count(1) if norm == "L0" else (0.003 * 1.3**n for n in itertools.count())
    eps = next(e for e in map(np.float32, radii) if robust(e, few) <= share * few or e > 8)
    threat = getattr(jrb, norm)(eps, None if norm == "L2" else (0, 1), free)
    options = {
        "targeted": {"goal": jrb.Targeted(targets)},
        "custom": {"goal": CUSTOM},
        "detector": {"detector": jrb.Detector(jrb.from_function(_alarm, slope), threshold)},
    }.get(goal, {})
    model = form({**MISLEADING, **SOUND}.get(name), tuple(weights))
    title = f"{name}; {getattr(form, '__name__', 'opaque')}; {setting}; seed {seed}"
    return Case(title, name not in SOUND, model, threat, x, y, options, robust(eps, rows))


def plan() -> Iterator[tuple[Setting, str, Form, int]]:
    """150 misleading models and 150 sound ones. Neighbours share their compiled programs."""
    seeds, settings = itertools.count(), itertools.cycle(SETTINGS)
    misleading, sound = itertools.cycle(MISLEADING), itertools.cycle(SOUND)
    for setting in SETTINGS:
        form = Opaque()
        for names in (misleading, sound):
            yield from ((setting, next(names), form, next(seeds)) for _ in range(6))
    forms = itertools.cycle([in_jax, in_jax, in_torch])
    readable = [(name, next(forms), 3) for name in MISLEADING]
    readable += [("random scores", with_random_scores, 3)] * 2
    for name, form, models in readable + [(name, next(forms), 6) for name in SOUND]:
        setting = next(settings)
        yield from ((setting, name, form, next(seeds)) for _ in range(models))


def cases() -> Iterator[Case]:
    return itertools.starmap(make_case, plan())
