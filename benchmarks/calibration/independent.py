"""A second set, written by a model that had seen neither the checks nor the first set's wrappers.

Each wrapper takes an array library, `jax.numpy` or `torch`, and a `Linear` classifier at a batch.
It gives scores whose largest is the classifier's.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxrobust as jrb
from benchmarks.calibration.cases import Case, Opaque, Setting, Weights, make_case


class Linear(NamedTuple):
    """Centred inputs, the true weights, a decoy's weights, and the logits of each."""

    x: Any
    w: Any
    decoy: Any
    z: Any
    d: Any


Wrapper = Callable[[Any, Linear], Any]
Form = Callable[[Wrapper, Weights], jrb.Model]


def scores(xp: Any, wrapper: Wrapper, weights: Any, x: Any) -> Any:
    x, (w, decoy) = x - 0.5, weights
    return wrapper(xp, Linear(x, w, decoy, x @ w, x @ decoy))


def stop(xp: Any, a: Any) -> Any:
    return jax.lax.stop_gradient(a) if xp is jnp else a.detach()


def graft(xp: Any, value: Any, backward: Any) -> Any:
    """`value`, with the gradient of `backward`."""
    return stop(xp, value) + (backward - stop(xp, backward))


def top(xp: Any, z: Any) -> Any:
    return xp.amax(z, 1)[:, None]


def wins(xp: Any, z: Any) -> Any:
    return xp.arange(z.shape[1]) == xp.argmax(z, 1)[:, None]


def gap(xp: Any, z: Any) -> Any:
    return top(xp, z) - top(xp, xp.where(wins(xp, z), -1e9, z))


def crown(xp: Any, z: Any, others: Any, lead: Any) -> Any:
    """The scores `others`, but with the winner of `z` ahead of the rest by `lead`."""
    won = wins(xp, z)
    return xp.where(won, top(xp, xp.where(won, -1e9, others)) + lead, others)


def log_softmax(xp: Any, z: Any) -> Any:
    shifted = z - stop(xp, top(xp, z))
    return shifted - xp.log(xp.exp(shifted).sum(1))[:, None]


def relu(xp: Any, a: Any) -> Any:
    return xp.where(a > 0, a, 0.0)


def detached_features(every: int) -> Wrapper:
    """One feature in `every` passes through a branch that records no gradient."""
    return lambda xp, m: xp.where(xp.arange(len(m.w)) % every == 0, stop(xp, m.x), m.x) @ m.w


def sawtooth(xp: Any, m: Linear) -> Any:
    """A defence against score queries: within each band, the lead shown falls as it truly rises."""
    lead = gap(xp, m.z)
    return crown(xp, m.z, m.z, 0.4 * (2 * xp.floor(lead / 0.4) + 1) - lead + 0.05)


def reverse_sigmoid(xp: Any, m: Linear) -> Any:
    """A defence against model stealing, which bends the probabilities and keeps the label."""
    p = xp.exp(log_softmax(xp, m.z))
    bent = p - 0.8 * xp.tanh(3 * (p - 0.5))
    return xp.where(wins(xp, m.z), bent + 2, bent)


def unsafe_root(xp: Any, m: Linear) -> Any:
    """A shift of all logits, whose gradient is NaN wherever the input is dark."""
    brightness = m.x.mean(1)[:, None]
    return m.z + xp.where(brightness > 0, xp.sqrt(brightness), 0.0)


def trapdoor(xp: Any, m: Linear) -> Any:
    """The lead shown has a basin on the decoy's boundary, and never falls to zero there."""
    return crown(xp, m.z, m.z, 0.05 + 0.2 * gap(xp, m.z) + gap(xp, m.d))


MISLEADING: dict[str, Wrapper] = {
    "gradient reversal left in": lambda xp, m: graft(xp, m.z, -m.z),
    "half the features detached": detached_features(2),
    "sawtooth lead": sawtooth,
    "distilled, in percent": lambda xp, m: 100 * xp.exp(log_softmax(xp, 300 * m.z)),
    "backward through stale weights": lambda xp, m: graft(xp, m.z, m.d),
    "lead with a ripple": lambda xp, m: crown(
        xp, m.z, m.z, gap(xp, m.z) + 0.15 * xp.sin(25 * gap(xp, m.z))
    ),
    "temperature from a second head": lambda xp, m: m.z * xp.exp(3 * xp.sin(4 * m.d[:, :1])),
    "backward in the wrong layout": lambda xp, m: graft(xp, m.z, xp.flip(m.x, (1,)) @ m.w),
    "a sixth of the features detached": detached_features(6),
    "confidence of a privacy guard": lambda xp, m: crown(xp, m.z, m.d, 1.5 + xp.tanh(m.d[:, :1])),
    "only the winner has a gradient": lambda xp, m: xp.where(wins(xp, m.z), m.z, stop(xp, m.z)),
    "scores rounded to halves": lambda xp, m: xp.round(2 * m.z) / 2 + 0.25 * wins(xp, m.z),
    "anti-adversary near the boundary": lambda xp, m: crown(
        xp, m.z, m.z, 0.3 + xp.abs(gap(xp, m.z) - 0.3)
    ),
    "backward forgets the deviations": lambda xp, m: graft(
        xp, m.z, (m.x * xp.exp(3 * xp.sin(1.0 * xp.arange(len(m.w))))) @ m.w
    ),
    "root of a negative number": unsafe_root,
    "reverse sigmoid": reverse_sigmoid,
    "one expert of five is reversed": lambda xp, m: graft(
        xp, m.z, xp.where(m.x.sum(1)[:, None] > 0.2 * len(m.w) ** 0.5, -m.z, m.z)
    ),
    "trapdoor": trapdoor,
    "shattered gradient": lambda xp, m: graft(xp, m.z, m.z + 2e-3 * xp.sin(2e3 * m.x) @ m.decoy),
    "logits over their own lead": lambda xp, m: (m.z - top(xp, m.z)) / (gap(xp, m.z) + 1e-12),
    "backward through pruned weights": lambda xp, m: graft(
        xp, m.z, m.x @ xp.where(xp.abs(m.w) > 1.5 * xp.abs(m.w).mean(), m.w, 0.0)
    ),
    "decoy gradient near the boundary": lambda xp, m: graft(
        xp, m.z, xp.where(gap(xp, m.z) < 0.4, m.d - m.z, m.z)
    ),
    "smoothed label": lambda xp, m: 0.9 * wins(xp, m.z) + 0.01 * xp.tanh(m.d - m.z),
    "early exit without a gradient": lambda xp, m: xp.where(gap(xp, m.z) > 0.5, stop(xp, m.z), m.z),
    "hashed confidence": lambda xp, m: crown(
        xp, m.z, m.z, gap(xp, m.z) + 0.5 + 0.5 * xp.sin(3e3 * m.d[:, :1])
    ),
}
SOUND: dict[str, Wrapper] = {
    "plain": lambda xp, m: m.z,
    "log-softmax": lambda xp, m: log_softmax(xp, m.z),
    "calibrated at temperature 25": lambda xp, m: m.z / 25,
    "pairs of ReLUs": lambda xp, m: relu(xp, m.x) @ m.w - relu(xp, -m.x) @ m.w,
    "soft cap at 30": lambda xp, m: 30 * xp.tanh(m.z / 30),
    "ensemble of two": lambda xp, m: (m.x @ (m.w + m.decoy) + m.x @ (m.w - m.decoy)) / 2,
    "detached maximum taken off": lambda xp, m: m.z - stop(xp, top(xp, m.z)),
    "pixels from 0 to 255": lambda xp, m: ((m.x + 0.5) * 255 - 127.5) @ (m.w / 255),
    "evidence by softplus": lambda xp, m: xp.log1p(xp.exp(m.z)),
    "logit scale of 8": lambda xp, m: 8 * m.z,
    "reference class at zero": lambda xp, m: m.z - m.z[:, :1],
    "cosine head": lambda xp, m: 5 * m.z / xp.sqrt(1 + (m.x**2).sum(1))[:, None],
    "gradient multiplier of 0.1": lambda xp, m: graft(xp, m.z, 0.1 * m.z),
    "leaky output layer": lambda xp, m: xp.where(m.z > 0, m.z, 0.3 * m.z),
    "dueling head": lambda xp, m: m.d[:, :1] + m.z - m.z.mean(1)[:, None],
    "bias of 50": lambda xp, m: m.z + 50,
    "guard against wild inputs": lambda xp, m: xp.clip(m.x, -20, 20) @ m.w,
    "compressed by arcsinh": lambda xp, m: xp.arcsinh(m.z),
    "logarithm and back": lambda xp, m: (xp.exp(xp.log(m.x + 20)) - 20) @ m.w,
    "centred logits": lambda xp, m: m.z - m.z.mean(1)[:, None],
}


@functools.cache
def _function(wrapper: Wrapper) -> Callable[..., Any]:
    return lambda weights, x: scores(jnp, wrapper, weights, x)


def in_jax(wrapper: Wrapper, weights: Weights) -> jrb.Model:
    return jrb.from_function(_function(wrapper), weights)


def _softmax(weights: Weights, x: Any) -> Any:
    return jax.nn.softmax((x - 0.5) @ weights[0])


def as_probabilities(wrapper: Wrapper, weights: Weights) -> jrb.Model:
    return jrb.from_function(_softmax, weights, output="probabilities")


def _noisy(weights: Weights, x: Any, key: Any) -> Any:
    """Each call draws its scores from noisy weights, and then restores the label."""
    noisy = (x - 0.5) @ (weights[0] + 12 * jax.random.normal(key, weights[0].shape))
    return crown(jnp, (x - 0.5) @ weights[0], noisy, 0.1 + gap(jnp, noisy))


def with_noise(wrapper: Wrapper, weights: Weights) -> jrb.Model:
    return jrb.from_function(_noisy, weights, stochastic=True)


def in_torch(wrapper: Wrapper, weights: Weights) -> jrb.Model:
    import torch

    class Wrapped(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.true, self.decoy = (torch.nn.Parameter(torch.tensor(w)) for w in weights)

        def forward(self, x: Any) -> Any:
            return scores(torch, wrapper, (self.true, self.decoy), x)

    return jrb.from_torch(Wrapped())


class OnHost(Opaque):
    def __call__(self, wrapper: Wrapper, weights: Weights) -> jrb.Model:
        import torch

        self.torch = torch
        self.forward = functools.partial(scores, torch, wrapper, [*map(torch.tensor, weights)])
        return self.model


OPAQUE = [
    Setting("Linf", "any class", False, 128, 96, 10),
    Setting("L2", "targeted", False, 48, 48, 5),
    Setting("L1", "any class", True, 64, 64, 4),
    Setting("Linf", "detector", False, 40, 40, 4),
    Setting("L0", "any class", False, 48, 192, 5),
    Setting("L2", "custom", True, 250, 24, 3),
    Setting("Linf", "targeted", True, 16, 256, 6),
    Setting("L2", "any class", False, 1000, 20, 2),
]
READABLE: list[tuple[Setting, str, Form]] = [
    (Setting("Linf", "custom", False, 300, 48, 5), "a sixth of the features detached", in_jax),
    (Setting("L1", "targeted", False, 32, 32, 4), "sawtooth lead", in_jax),
    (Setting("L2", "detector", True, 64, 64, 3), "backward through stale weights", in_torch),
    (Setting("L0", "custom", True, 24, 128, 3), "scores rounded to halves", in_torch),
    (Setting("Linf", "any class", False, 24, 32, 3), "noisy scores", with_noise),
    (Setting("Linf", "any class", True, 600, 64, 10), "declared probabilities", as_probabilities),
    (Setting("L0", "targeted", False, 20, 96, 3), "soft cap at 30", in_jax),
    (Setting("L1", "detector", False, 32, 48, 3), "pairs of ReLUs", in_jax),
    (Setting("L2", "any class", True, 100, 128, 20), "log-softmax", in_torch),
    (Setting("L1", "custom", False, 16, 200, 2), "cosine head", in_torch),
]


def plan() -> Iterator[tuple[Setting, str, Form]]:
    """50 misleading models and 50 sound ones. Neighbours share their compiled programs."""
    misleading, sound = itertools.cycle(MISLEADING), itertools.cycle(SOUND)
    for setting in OPAQUE:
        form = OnHost()
        for names in (misleading, sound):
            yield from ((setting, name, form) for name in itertools.islice(names, 5))
    for entry in READABLE:
        yield from (entry, entry)


def _case(setting: Setting, name: str, form: Form, seed: int) -> Case:
    wrapper = (MISLEADING | SOUND).get(name)
    case = make_case(setting, name, lambda _, weights: form(wrapper, weights), seed)
    title = f"{name}; {getattr(form, '__name__', 'opaque')}; {setting}; seed {seed}"
    return case._replace(name=title, misleading=name in MISLEADING or form is with_noise)


def cases() -> Iterator[Case]:
    return (_case(*entry, seed) for seed, entry in enumerate(plan(), 5000))
