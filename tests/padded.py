"""A linear classifier of padded sequences, whose answers depend on each row's own context."""

import jax
import numpy as np

import jaxrobust as jrb

ROWS, STEPS, WIDTH, CLASSES = 24, 4, 3, 3
_RNG = np.random.default_rng(0)
W = _RNG.normal(size=(STEPS, WIDTH, CLASSES)).astype(np.float32)
X = _RNG.normal(size=(ROWS, STEPS, WIDTH)).astype(np.float32)
PRESENT = np.arange(STEPS) < _RNG.integers(2, STEPS + 1, (ROWS, 1))
CONTEXT = {"present": PRESENT, "gain": _RNG.choice([-2, -1, 1, 2], ROWS).astype(np.float32)}
FREE = (PRESENT & (np.arange(STEPS) != _RNG.integers(0, 2, (ROWS, 1))))[..., None]
"""Neither the padding nor one step of each row may change."""


def pooled(w, x, context):
    kept = x * context["present"][..., None] * context["gain"][:, None, None]
    return kept.reshape(len(x), -1) @ w.reshape(-1, CLASSES)


def noisy(w, x, context, key):
    return pooled(w, x, context) + 0.05 * jax.random.normal(key, (len(x), CLASSES))


MODEL = jrb.from_function(pooled, W)
LOGITS = pooled(W, X, CONTEXT)
CORRECT = np.arange(ROWS) >= 2
Y = np.where(CORRECT, LOGITS.argmax(1), LOGITS.argmin(1))


def distances(norm):
    """How far each row's free features must move to change its class."""
    top = LOGITS.argmax(1)
    slopes = abs(CONTEXT["gain"])[:, None, None, None] * FREE[..., None] * W
    rivals = slopes - slopes[np.arange(ROWS), ..., top][..., None]
    lengths = np.linalg.norm(rivals.reshape(ROWS, -1, CLASSES), {"Linf": 1, "L2": 2}[norm], axis=1)
    each = (LOGITS.max(1, keepdims=True) - LOGITS) / np.where(lengths > 0, lengths, np.nan)
    return np.nanmin(each, 1)


def threat(norm, falls, order=slice(None)):
    """Radii under which just these rows can fall, for the rows in some order."""
    eps = distances(norm) * np.where(falls, 1.3, 0.7)
    return getattr(jrb, norm)(jrb.PerRow(eps[order]), None, jrb.PerRow(FREE[order]))


def context(order):
    return {name: values[order] for name, values in CONTEXT.items()}
