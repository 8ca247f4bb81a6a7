"""Small models whose right answers are known. Shapes are shared, so that little is compiled."""

import contextlib
import importlib
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxrobust as jrb

KEY = jax.random.key(0)
ROWS, FEATURES = 32, 12


def peer(name):
    """Import a peer library. Only CI insists that it is installed."""
    required = os.environ.get("JAXROBUST_REQUIRE_PEERS")
    return importlib.import_module(name) if required else pytest.importorskip(name)


def affine(params, x):
    return x.reshape(len(x), -1) @ params[0] + params[1]


def linear_params(classes=2, features=FEATURES, seed=0):
    w = np.random.default_rng(seed).normal(size=(features, classes)).astype(np.float32)
    return w, -0.5 * w.sum(0)


def linear(classes=2, shape=(FEATURES,), rows=ROWS, seed=0, scale=1.0):
    """A linear model, inputs well inside [0, 1], and the labels that it predicts."""
    params = linear_params(classes, int(np.prod(shape)), seed)
    x = np.random.default_rng(seed + 1).uniform(0.3, 0.7, (rows, *shape)).astype(np.float32)
    scaled = tuple(np.float32(scale) * part for part in params)
    return jrb.from_function(affine, scaled), x, affine(params, x).argmax(1)


def boundary_distance(model, x, y, norm):
    """The closed form for a linear model without bounds: the margin over the dual norm."""
    w, b = (np.asarray(part, np.float64) for part in model.weights)
    logits = affine((w, b), x)
    gaps = logits[np.arange(len(x)), y][:, None] - logits
    dual = {"Linf": 1, "L2": 2, "L1": np.inf}[norm]
    lengths = np.linalg.norm(w.T[y][:, None] - w.T[None], dual, axis=2)
    return np.where(lengths > 0, gaps / np.where(lengths > 0, lengths, 1), np.inf).min(1)


def splitting_eps(distances):
    """A radius in the widest gap near the median, so that about half of the rows can fall."""
    middle = np.sort(distances)[len(distances) // 3 : -len(distances) // 3]
    gap = np.argmax(np.diff(middle))
    return float(middle[gap : gap + 2].mean())


def convnet(params, x):
    layout = ("NHWC", "HWIO", "NHWC")
    x = lax.conv_general_dilated(x - 0.5, params[0], (1, 1), "SAME", dimension_numbers=layout)
    x = lax.reduce_window(jax.nn.relu(x), -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    x = lax.conv_general_dilated(x, params[1], (2, 2), "SAME", dimension_numbers=layout)
    return jax.nn.relu(x).reshape(len(x), -1) @ params[2]


def cnn(rows=ROWS, seed=0):
    """A random ReLU network with a max-pool, images for it, and the labels that it predicts."""
    rng = np.random.default_rng(seed)
    shapes = [(3, 3, 3, 8), (3, 3, 8, 8), (72, 5)]
    params = [(rng.normal(size=s) / np.prod(s[:-1]) ** 0.5).astype(np.float32) for s in shapes]
    x = np.random.default_rng(1).random((rows, 12, 12, 3), np.float32)
    model = jrb.from_function(convnet, params)
    return model, x, np.asarray(model(x)).argmax(1)


def noisy_affine(params, x, key):
    logits = affine(params, x)
    return logits + 0.5 * jax.random.normal(key, logits.shape)


@contextlib.contextmanager
def compilations():
    """A list that gains an entry whenever XLA compiles."""
    seen = []

    def listener(event, seconds, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
