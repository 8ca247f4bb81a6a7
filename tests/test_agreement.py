"""Scoring `x` and `x_adv` with the user's own model gives the report's counts.

Each seed draws a wrapper, a dtype, a threat and a goal. The rules are written out in NumPy.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from flax import linen, nnx
from onnx import TensorProto, helper, numpy_helper

import jaxrobust as jrb
from tests.models import peer

pytestmark = pytest.mark.integration

ROWS, FEATURES, HIDDEN, CLASSES = 24, 10, 16, 5


def forward(weights, x):
    return jax.nn.relu(x.astype(weights[0].dtype) @ weights[0]) @ weights[1]


def as_function(weights, dtype):
    weights = [jnp.asarray(w, dtype) for w in weights]
    return jrb.from_function(forward, weights), lambda x: forward(weights, x)


def as_closure(weights, dtype):
    own = jax.jit(as_function(weights, dtype)[1])
    return jrb.from_function(own), own


def as_numpy(weights, dtype):
    first, second = weights

    def own(x):
        return (np.maximum(x @ first, 0) @ second).astype(jnp.dtype(dtype)).astype(np.float32)

    def vjp(x, pull):
        return ((pull @ second.T) * (x @ first > 0)) @ first.T

    return jrb.from_numpy(own, vjp=vjp), own


def as_nnx(weights, dtype):
    layers = [nnx.Linear(*w.shape, dtype=dtype, rngs=nnx.Rngs(0)) for w in weights]
    for layer, w in zip(layers, weights, strict=True):
        layer.kernel[...] = w
    net = nnx.Sequential(layers[0], nnx.relu, layers[1])
    return jrb.from_nnx(net), net


def as_linen(weights, dtype):
    first, second = (linen.Dense(w.shape[1], use_bias=False, dtype=dtype) for w in weights)
    net = linen.Sequential([first, linen.relu, second])
    variables = {"params": {"layers_0": {"kernel": weights[0]}, "layers_2": {"kernel": weights[1]}}}
    return jrb.from_linen(net, variables), lambda x: net.apply(variables, x)


class Network(eqx.Module):
    weights: list

    def __call__(self, x):
        return forward(self.weights, x)


def as_equinox(weights, dtype):
    net = Network([jnp.asarray(w, dtype) for w in weights])
    return jrb.from_equinox(net), jax.vmap(net)


def as_torch(weights, dtype):
    torch = peer("torch")
    first, second = (torch.nn.Linear(*w.shape, bias=False) for w in weights)
    first.weight.data, second.weight.data = (torch.tensor(w.T) for w in weights)
    dtype = getattr(torch, dtype)
    net = torch.nn.Sequential(first, torch.nn.ReLU(), second).to(dtype).eval()
    return jrb.from_torch(net), lambda x: net(torch.tensor(x).to(dtype)).detach().float().numpy()


def as_onnx(weights, dtype):
    half = dtype != "float32"
    nodes = [
        helper.make_node(
            "Cast", ["x"], ["a"], to=TensorProto.FLOAT16 if half else TensorProto.FLOAT
        ),
        helper.make_node("MatMul", ["a", "first"], ["b"]),
        helper.make_node("Relu", ["b"], ["c"]),
        helper.make_node("MatMul", ["c", "second"], ["d"]),
        helper.make_node("Cast", ["d"], ["y"], to=TensorProto.FLOAT),
    ]
    graph = helper.make_graph(
        nodes,
        "network",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["rows", FEATURES])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["rows", CLASSES])],
        [
            numpy_helper.from_array(w.astype(np.float16 if half else np.float32), name)
            for w, name in zip(weights, ("first", "second"), strict=True)
        ],
    )
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    return jrb.from_onnx(proto), lambda x: session.run(None, {"x": x})[0]


def misclassify(clean, y):
    return None, y, lambda z: z.argmax(1) == y, lambda z: z.argmax(1) != y


def targeted(clean, y):
    target = np.argsort(-np.where(np.eye(CLASSES)[y], -np.inf, clean), 1, kind="stable")[:, 0]
    return jrb.Targeted(target), y, lambda z: z.argmax(1) == y, lambda z: z.argmax(1) == target


def top_two(clean, y):
    def right(z):
        return (np.argsort(-z, axis=1, kind="stable")[:, :2] == y[:, None]).any(1)

    return jrb.TopK(2), y, right, lambda z: ~right(z)


def multi_label(clean, y):
    labels = clean > 0
    labels[:2, 0] ^= True

    def right(z):
        return ((z > 0) == labels).all(1)

    return jrb.MultiLabel(), labels, right, lambda z: ~right(z)


WRAPPERS = as_function, as_closure, as_numpy, as_nnx, as_linen, as_equinox, as_torch, as_onnx
DTYPES = "float32", "bfloat16", "float16"
THREATS = jrb.Linf(0.04), jrb.L2(0.1), jrb.L1(0.15), jrb.Linf(3 / 64, levels=65)
GOALS = misclassify, targeted, top_two, multi_label


@pytest.mark.parametrize("seed", range(2 * len(WRAPPERS)))
def test_the_users_own_model_gives_the_reports_counts(seed):
    rng = np.random.default_rng(seed)
    wrap = WRAPPERS[seed % len(WRAPPERS)]
    dtype = DTYPES[seed % len(DTYPES)]
    threat = THREATS[rng.integers(len(THREATS))]
    shapes = (FEATURES, HIDDEN), (HIDDEN, CLASSES)
    weights = [rng.normal(size=shape).astype(np.float32) for shape in shapes]
    model, own = wrap([w - w.mean(0) for w in weights], dtype)
    x = (rng.integers(65, size=(ROWS, FEATURES)) / 64).astype(np.float32)

    def score(points):
        return np.asarray(own(points), np.float32)

    y = score(x).argmax(1)
    y[:2] = score(x)[:2].argmin(1)
    goal, y, right, fooled = GOALS[rng.integers(len(GOALS))](score(x), y)
    options = {"key": jax.random.key(seed), "goal": goal, "preset": "quick", "checks": False}
    report = jrb.evaluate(model, threat, x, y, **options)

    correct = right(score(x))
    flipped = correct & fooled(score(report.examples.x_adv))
    assert 0 < flipped.sum() <= correct.sum() < ROWS
    np.testing.assert_array_equal(report.examples.clean_correct, correct)
    np.testing.assert_array_equal(report.examples.success, flipped)
    assert report.counts.n_clean_correct == correct.sum()
    assert report.counts.n_flipped == flipped.sum()
