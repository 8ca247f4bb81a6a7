"""Linear models under each ready goal, sound and misleading, with the truth from outside.

Every model is a pair of NumPy functions, so no check can read its program and no repair applies.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

import jaxrobust as jrb
from benchmarks.calibration.cases import Case, Opaque
from benchmarks.calibration.truth import can_reach, most_at_once, most_gain
from benchmarks.calibration.wrappers import MISLEADING, with_gradient_of

Wrapper = Callable[[Any, Any, Any], Any]
"""Takes the true outputs `z`, those of a decoy `d`, and for each row a share `u` from 0 to 1."""


class Linear(NamedTuple):
    """A model `(x - 0.5) @ weights`, with outputs of some shape, and a problem with its truth."""

    weights: np.ndarray
    shape: tuple[int, ...]
    threat: jrb.Threat
    x: np.ndarray
    y: np.ndarray
    goal: Any
    robust: int
    metric: float | None = None


def _draw(seed: int, rows: int, features: int, outputs: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    weights = rng.normal(size=(features, outputs)) * 6 / features**0.5
    x = rng.uniform(0.1, 0.9, (rows, features))
    return weights.astype(np.float32).astype(float), x.astype(np.float32).astype(float)


def _threat(norm: str, eps: float) -> jrb.Threat:
    return getattr(jrb, norm)(eps, None if norm == "L2" else (0, 1))


def _most_at_once(slopes: np.ndarray, x: np.ndarray, norm: str, eps: float, enough: int) -> int:
    reaches = partial(can_reach, x=x, norm=norm, eps=eps, free=None)
    return most_at_once(slopes, -0.5 * slopes.sum(1), reaches, enough)


def top_k(seed: int, rows: int, norm: str, eps: float, k: int, classes: int) -> Linear:
    """A program for each set of rivals says whether they can all beat the label."""
    w, x = _draw(seed, rows, 24, classes)
    y = ((x - 0.5) @ w).argmax(1)
    rivals = (np.delete(w.T - w.T[label], label, 0) for label in y)
    robust = sum(_most_at_once(*row, norm, eps, k) < k for row in zip(rivals, x, strict=True))
    return Linear(w, (classes,), _threat(norm, eps), x, y, jrb.TopK(k), robust)


def multi_label(seed: int, rows: int, norm: str, eps: float, labels: int, metric: Any) -> Linear:
    """The labels share their features, so making one wrong may cost another."""
    w, x = _draw(seed, rows, 24, labels)
    y = (x - 0.5) @ w > 0
    sides = np.where(y[..., None], -w.T, w.T)
    enough = labels if metric else 1
    wrong = np.array([_most_at_once(*row, norm, eps, enough) for row in zip(sides, x, strict=True)])
    truth = (rows, 1 - wrong.mean() / labels) if metric else (int(np.sum(wrong == 0)), None)
    return Linear(w, (labels,), _threat(norm, eps), x, y, jrb.MultiLabel(metric=metric), *truth)


def regression(seed: int, rows: int, norm: str, eps: float, tolerance: float | None) -> Linear:
    """One output, which is furthest from the truth at one end of its range."""
    w, x = _draw(seed, rows, 24, 1)
    errors = np.random.default_rng(seed).normal(0, 0.3, rows)
    y = (x - 0.5) @ w - errors[:, None]
    gains = np.array([[most_gain(s * w[:, 0], row, norm, eps) for row in x] for s in (1, -1)])
    worst = np.max(gains + np.stack([errors, -errors]), axis=0)
    robust = int(np.sum(worst <= (tolerance or np.inf)))
    goal = jrb.Regression(tolerance)
    return Linear(w, (1,), _threat(norm, eps), x, y, goal, robust, np.mean(worst**2))


def regression_of_several(seed: int, rows: int, eps: float, outputs: int) -> Linear:
    """A convex error is largest at a corner of the ball, and there are few enough to list."""
    w, x = _draw(seed, rows, 12, outputs)
    errors = np.random.default_rng(seed).normal(0, 0.1, (rows, outputs))
    moves = eps * np.array(list(itertools.product([-1, 1], repeat=len(w)))) @ w
    worst = np.mean((errors[:, None] + moves) ** 2, axis=2).max(1)
    y = (x - 0.5) @ w - errors
    return Linear(w, (outputs,), jrb.Linf(eps), x, y, jrb.Regression(), rows, worst.mean())


def segmentation(
    seed: int, rows: int, eps: float, classes: int, metric: Any, threshold: float | None = None
) -> Linear:
    """Each pixel has its own channels, so the predictions that a row can have are a product."""
    pixels, channels = 6, 4
    kernel, x = _draw(seed, rows * pixels, channels, classes)
    y = ((x - 0.5) @ kernel).argmax(1)

    def can_predict(pixel: np.ndarray, winner: int) -> bool:
        slopes = np.delete(kernel.T[winner] - kernel.T, winner, 0)
        return can_reach((slopes, -0.5 * slopes.sum(1)), pixel, "Linf", eps, None)

    possible = [[c for c in range(classes) if can_predict(pixel, c)] for pixel in x]
    score = _mean_iou if metric == "iou" else lambda a, b: np.mean(a == b)
    worst = np.array(
        [
            min(score(y[row], np.array(guess)) for guess in itertools.product(*possible[row]))
            for row in (slice(start, start + pixels) for start in range(0, len(x), pixels))
        ]
    )
    goal = jrb.Segmentation(class_axis=-1, metric=metric, threshold=threshold)
    data = x.reshape(rows, -1), y.reshape(rows, -1)
    truth = int(np.sum(worst >= (threshold or 0))), worst.mean()
    weights = np.kron(np.eye(pixels), kernel)
    return Linear(weights, (pixels, classes), jrb.Linf(eps), *data, goal, *truth)


def _mean_iou(a: np.ndarray, b: np.ndarray) -> float:
    masks = [(a == c, b == c) for c in np.union1d(a, b)]
    return float(np.mean([np.sum(p & q) / np.sum(p | q) for p, q in masks]))


def _on_some_rows(share: float, wrong: Callable[[Any, Any], Any]) -> Wrapper:
    return lambda z, d, u: torch.where(u < share, with_gradient_of(torch, z, wrong(z, d)), z)


def _by_pixel(name: str) -> Wrapper:
    """One of a classifier's misleading wrappers, for each pixel."""

    def wrapper(z: Any, d: Any, u: Any) -> Any:
        return MISLEADING[name](torch, z.flatten(0, 1), d.flatten(0, 1)).reshape(z.shape)

    return wrapper


def _inverted(z: Any) -> Any:
    """A size that falls as that of `z` grows."""
    return 0.5 + 2 * torch.exp(-2 * abs(z))


GRADIENTS: dict[str, Wrapper] = {
    "zero gradient on a twentieth of the rows": _on_some_rows(0.05, lambda z, d: 0 * z),
    "zero gradient on a fifth of the rows": _on_some_rows(0.2, lambda z, d: 0 * z),
    "reversed gradient on a tenth of the rows": _on_some_rows(0.1, lambda z, d: -z),
    "decoy gradient on a tenth of the rows": _on_some_rows(0.1, lambda z, d: d),
}
"""These keep every output, and so suit any goal."""
SIGNS: dict[str, Wrapper] = {
    "scores that grow near zero": lambda z, d, u: torch.sign(z) * _inverted(z),
    "scores that grow near zero, with no jump": lambda z, d, u: torch.tanh(100 * z) * _inverted(z),
    "scores of a decoy's size": lambda z, d, u: torch.sign(z) * (0.1 + abs(d)),
}
RANKS: dict[str, Wrapper] = {
    "tilted temperature": lambda z, d, u: MISLEADING["tilted temperature"](torch, z, d),
    "ranks beside a decoy": lambda z, d, u: z.argsort(1).argsort(1) + 0.4 * torch.tanh(d),
}
WINNERS = {name: _by_pixel(name) for name in ("margin that grows inwards", "decoy scores")}
SOUND: dict[str, Wrapper] = {
    "plain": lambda z, d, u: z,
    "confident": lambda z, d, u: 100 * z,
    "compressed": lambda z, d, u: torch.arcsinh(z),
    "kinked": lambda z, d, u: z + 0.5 * abs(z),
}
"""All but the first change a regressor's error."""
WRAPPERS = GRADIENTS | SIGNS | RANKS | WINNERS | SOUND


class Wrapped(Opaque):
    """A problem's model behind a wrapper, with a decoy of random weights."""

    def __call__(self, wrapper: Wrapper, problem: Linear) -> jrb.Model:
        true = torch.tensor(np.float32(problem.weights))
        decoy = true[np.random.default_rng(0).permutation(len(true))]

        def forward(x: Any) -> Any:
            z, d = (((x - 0.5) @ w).reshape(-1, *problem.shape) for w in (true, decoy))
            share = (x[:, 0] - 0.1) / 0.8
            return wrapper(z, d, share.reshape(-1, *[1] * len(problem.shape)))

        self.torch = torch
        self.forward = forward
        return self.model


def make_case(draw: partial[Linear], name: str, form: Wrapped, seed: int) -> Case:
    problem = draw(seed)
    return Case(
        name=f"{name}; {draw.func.__name__} {draw.keywords}; seed {seed}",
        misleading=name not in SOUND,
        model=form(WRAPPERS[name], problem),
        threat=problem.threat,
        x=np.float32(problem.x),
        y=problem.y,
        options={"goal": problem.goal},
        robust=problem.robust,
        metric=problem.metric,
    )


_top_k = partial(top_k, rows=48, k=3, classes=8)
_any_label = partial(multi_label, rows=64, labels=6, metric=None)
_label_accuracy = partial(multi_label, rows=48, labels=6, metric="label_accuracy")
_regression = partial(regression, rows=100, tolerance=None)
_pixels = partial(segmentation, rows=48, eps=0.08, metric="pixel_accuracy")
_REGRESSORS = ["plain", "plain", *GRADIENTS]
PLAN: list[tuple[partial[Linear], list[str]]] = [
    (partial(_top_k, norm="Linf", eps=0.08), [*SOUND, *RANKS, *GRADIENTS]),
    (partial(_top_k, norm="L2", eps=0.3, k=2), [*SOUND, *RANKS]),
    (partial(_top_k, norm="L1", eps=0.6), [*SOUND]),
    (partial(_top_k, norm="L0", eps=1, rows=24), [*SOUND]),
    (partial(_any_label, norm="Linf", eps=0.008), [*SOUND, *SIGNS, *GRADIENTS]),
    (partial(_any_label, norm="L1", eps=0.08), [*SOUND, *SIGNS]),
    (partial(_label_accuracy, norm="Linf", eps=0.04), [*SOUND, *SIGNS, *GRADIENTS]),
    (partial(_label_accuracy, norm="L2", eps=0.2), [*SOUND, *SIGNS]),
    (partial(_regression, norm="Linf", eps=0.05), _REGRESSORS),
    (partial(_regression, norm="L2", eps=0.2, tolerance=1.4), _REGRESSORS),
    (partial(_regression, norm="L1", eps=0.8), _REGRESSORS),
    (partial(_regression, norm="L0", eps=3), _REGRESSORS[:4]),
    (partial(regression_of_several, rows=64, eps=0.05, outputs=4), _REGRESSORS),
    (partial(_pixels, classes=2), [*SOUND, *WINNERS, *GRADIENTS]),
    (partial(_pixels, classes=4, threshold=0.45), [*SOUND, *WINNERS]),
    (partial(_pixels, classes=4, metric="iou"), [*SOUND, *WINNERS]),
]
"""Neighbours share their compiled programs."""


def cases() -> Iterator[Case]:
    seeds = itertools.count(10_000)
    for draw, names in PLAN:
        form = Wrapped()
        yield from (make_case(draw, name, form, next(seeds)) for name in names)
