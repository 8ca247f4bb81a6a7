"""`evaluate` on a binarised network from an ONNX file, beside an attack written for that network.

The network is trained here on MNIST, as by Hubara et al. (2016): weights and activations are signs,
and the logits are integers that often tie. Its file is channels-last, with a batch fixed at 1. It
exits with an error if `evaluate` breaks fewer rows, or if a flip does not replay in onnxruntime.
"""

import functools
import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnx.parser
import optax
from jax import Array, lax

import jaxrobust as jrb
from benchmarks import common
from benchmarks.checkpoints import Weights
from benchmarks.onnx_exports import replayed, runtime_scores

SHAPES = {"w0": (16, 1, 4, 4), "w1": (32, 16, 4, 4), "w2": (1568, 256), "w3": (256, 10)}
TEMPERATURE = 16.0
"""The logits reach 256, which would saturate a softmax."""
TRAINING_STEPS, BATCH = 1500, 100
ATTACK_STEPS, RESTARTS = 100, 3
GRAPH = """
<ir_version: 7, opset_import: ["": 13]>
binarised (float[1, 28, 28, 1] x) => (float[1, 10] y) <int64[2] flat = {1, 1568}> {
    image = Transpose<perm = [0, 3, 1, 2]>(x)
    a0 = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(image, w0)
    b0 = BatchNormalization(a0, scale0, bias0, mean0, variance0)
    s0 = Sign(b0)
    a1 = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(s0, w1)
    b1 = BatchNormalization(a1, scale1, bias1, mean1, variance1)
    s1 = Sign(b1)
    features = Reshape(s1, flat)
    a2 = MatMul(features, w2)
    b2 = BatchNormalization(a2, scale2, bias2, mean2, variance2)
    s2 = Sign(b2)
    y = MatMul(s2, w3)
}
"""

Surrogate = Callable[[Array], Array]


def hard_tanh(x: Array) -> Array:
    return jnp.clip(x, -1, 1)


SURROGATES: tuple[Surrogate, ...] = (hard_tanh, lambda x: jnp.tanh(2 * x))


def sign(x: Array, surrogate: Surrogate = hard_tanh) -> Array:
    soft = surrogate(x)
    return lax.stop_gradient(jnp.sign(x)) + (soft - lax.stop_gradient(soft))


def forward(w: Weights, x: Array, surrogate: Surrogate = hard_tanh) -> tuple[Array, Weights]:
    """The logits, and the batch's statistics, which are used where `w` has none of its own."""
    x, statistics = x.transpose(0, 3, 1, 2), {}
    for i in range(3):
        if i < 2:
            x = lax.conv(x, sign(w[f"w{i}"]), (2, 2), "SAME")
        else:
            x = (x.reshape(len(x), -1) @ sign(w["w2"]))[..., None, None]
        statistics |= {f"mean{i}": x.mean((0, 2, 3)), f"variance{i}": x.var((0, 2, 3))}
        scale, bias, mean, variance = (
            (statistics | w)[f"{name}{i}"][:, None, None]
            for name in ("scale", "bias", "mean", "variance")
        )
        x = sign((x - mean) * scale * lax.rsqrt(variance + 1e-5) + bias, surrogate)
    return x.reshape(len(x), -1) @ sign(w["w3"]), statistics


def cross_entropy(logits: Array, y: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits / TEMPERATURE, y)


def margin(logits: Array, y: Array) -> Array:
    true = jax.nn.one_hot(y, 10, dtype=bool)
    return jnp.max(logits, 1, where=~true, initial=-jnp.inf) - jnp.sum(logits, 1, where=true)


def train(x: np.ndarray, y: np.ndarray) -> Weights:
    rng = np.random.default_rng(0)
    w = {name: jnp.float32(rng.uniform(-0.1, 0.1, shape)) for name, shape in SHAPES.items()}
    for i, channels in enumerate((16, 32, 256)):
        w |= {f"scale{i}": jnp.ones(channels), f"bias{i}": jnp.zeros(channels)}
    optimiser = optax.adam(optax.cosine_decay_schedule(5e-3, TRAINING_STEPS))

    @jax.jit
    def step(
        w: Weights, state: optax.OptState, x: Array, y: Array
    ) -> tuple[Weights, optax.OptState]:
        gradient = jax.grad(lambda w: cross_entropy(forward(w, x)[0], y).mean())(w)
        updates, state = optimiser.update(gradient, state)
        return optax.apply_updates(w, updates), state

    state = optimiser.init(w)
    for rows in rng.integers(len(x), size=(TRAINING_STEPS, BATCH)):
        w, state = step(w, state, x[rows], y[rows])
    return w | forward(w, x[:2000])[1] | {name: jnp.sign(w[name]) for name in SHAPES}


def save(w: Weights, path: Path) -> None:
    proto = onnx.parser.parse_model(GRAPH)
    for name, value in w.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    onnx.save(proto, path)


@functools.partial(jax.jit, static_argnames=("surrogate", "loss"))
def straight_through(
    w: Weights, x: Array, y: Array, eps: float, key: Array, surrogate: Surrogate, loss: Callable
) -> Array:
    """Whether PGD with momentum, a decaying step and a straight-through gradient flips each row."""
    low, high = jnp.maximum(x - eps, 0), jnp.minimum(x + eps, 1)

    def objective(point: Array) -> tuple[Array, Array]:
        logits = forward(w, point, surrogate)[0]
        return loss(logits, y).sum(), margin(logits, y) > 0

    def step(carry: tuple[Array, Array], size: Array) -> tuple[tuple[Array, Array], Array]:
        point, momentum = carry
        gradient, flipped = jax.grad(objective, has_aux=True)(point)
        momentum = 0.75 * momentum + gradient / (
            jnp.abs(gradient).mean((1, 2, 3), keepdims=True) + 1e-30
        )
        return (jnp.clip(point + size * jnp.sign(momentum), low, high), momentum), flipped

    start = jax.random.uniform(key, x.shape, minval=low, maxval=high)
    sizes = eps * jnp.linspace(0.5, 0.02, ATTACK_STEPS)
    return lax.scan(step, (start, jnp.zeros_like(x)), sizes)[1].any(0)


def broken_by_hand(w: Weights, x: np.ndarray, y: np.ndarray, eps: float) -> np.ndarray:
    """The worst case over both surrogates, both losses and the restarts."""
    runs = itertools.product(SURROGATES, (cross_entropy, margin), range(RESTARTS))
    flips = [
        straight_through(w, x, y, eps, jax.random.key(n), *run[:2]) for n, run in enumerate(runs)
    ]
    return np.any(flips, axis=0)


def images(path: Path) -> tuple[np.ndarray, np.ndarray]:
    with np.load(path) as arrays:
        return arrays["x"].astype(np.float32) / 255, arrays["y"].astype(np.int32)


def main() -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--rows", type=int, default=100)
    parser.add_argument("--eps", type=float, nargs="+", default=(0.01, 0.05))
    arguments = parser.parse_args()
    jrb.use_cpu_cores()
    common.print_hardware()
    w = train(*images(arguments.data / "mnist_train_20000.npz"))
    x, y = (part[:1000] for part in images(arguments.data / "mnist_test.npz"))
    with tempfile.TemporaryDirectory() as folder:
        save(w, path := Path(folder, "binarised.onnx"))
        model, theirs = jrb.from_onnx(path), runtime_scores(path, x)
        correct, equal = theirs.argmax(1) == y, np.all(model(x) == theirs, axis=1)
        print(f"Of 1,000 rows, {correct.sum()} are correct, and {equal.sum()} have equal logits.\n")
        x, y, correct = (part[: arguments.rows] for part in (x, y, correct))
        titles = "Broken by STE", "Broken by `evaluate`", "Only by STE", "Flips replayed"
        common.print_header("Linf", f"Correct, of {len(x)}", *titles, "Reportable")
        passed = True
        for eps in arguments.eps:
            by_hand = broken_by_hand(w, x, y, eps) & correct
            report = jrb.evaluate(model, jrb.Linf(eps), x, y, key=jax.random.key(0))
            confirmed, flips = replayed(path, report, y)
            missed = by_hand & ~np.asarray(report.examples.success)
            counts = correct.sum(), by_hand.sum(), flips, missed.sum(), f"{confirmed} of {flips}"
            common.print_row([eps, *counts, "yes" if report.reportable else "no"])
            passed &= confirmed == flips >= by_hand.sum()
    if not passed:
        raise SystemExit("evaluate broke fewer rows, or some flips do not replay in onnxruntime.")


if __name__ == "__main__":
    main()
