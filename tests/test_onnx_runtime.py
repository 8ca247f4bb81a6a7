"""Values that 16 or 32 bits cannot hold, and onnxruntime as a translated file's original."""

import equinox as eqx
import jax
import numpy as np
import onnx
import onnxruntime
import pytest

import jaxrobust as jrb
from tests.models import KEY
from tests.onnx_models import IMAGES, build, convnet, runtime_scores

HASHED = """(float[N, 2] x, int64[N] ids) => (float[N, 2] y)
    <int64 factor = {1000003}, int64 buckets = {97}> {
    product = Mul(ids, factor)
    bucket = Mod(product, buckets)
    bias = Gather(table, bucket)
    y = Add(x, bias)
}"""


def predicted(model, x, context=None):
    """The outputs, which must be the same eagerly and compiled."""
    compiled = jax.jit(lambda model, x, context: model(x, context=context))(model, x, context)
    np.testing.assert_allclose(model(x, context=context), compiled, 1e-6)
    return np.asarray(compiled)


@pytest.mark.parametrize(
    ("body", "row", "expected"),
    [
        ("y = ReduceL2<axes = [2]>(x)", [300, 1, 1], [300]),
        ("y = ReduceL2<axes = [2]>(x)", [3e-4, 4e-4, 0], [5e-4]),
        ("y = ReduceProd<axes = [2]>(x)", [1e3, 1e3, 1e-3], [1e3]),
        ("y = ReduceMean<axes = [2]>(x)", [6e4, 6e4, 6e4], [6e4]),
        ("y = AveragePool<kernel_shape = [3]>(x)", [6e4, 6e4, 6e4], [6e4]),
        ("y = GlobalAveragePool(x)", [6e4, 6e4, 6e4], [6e4]),
        ("y = Mean(x, x)", [6e4, 1, 2], [6e4, 1, 2]),
        ("n = Neg(x) y = Sum(x, x, n)", [6e4, 1, 2], [6e4, 1, 2]),
        ("a = Constant<value_int = 2>() y = CumSum(x, a)", [2048, 1, -2048], [2048, 2048, 1]),
        ("f = Flatten(x) y = Gemm<alpha = 0.01, transB = 1>(f, f)", [300, 0, 0], [900]),
    ],
)
def test_half_precision_is_accumulated_in_float32(body, row, expected):
    model = jrb.from_onnx(build(f"(float16[1, 1, 3] x) => (float16 y) {{ {body} }}"))
    found = predicted(model, np.float16([[row]]))
    assert found.dtype == np.float16
    np.testing.assert_allclose(found.ravel(), expected, 1e-3)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("h = Add(i, big)", [2**40, 2**40]),
        ("s = Add(i, big) h = Sub(s, big)", [1, 2]),
        ("s = Mul(i, big) h = Mod(s, prime)", [2**40 % 1000003, 2**41 % 1000003]),
        ("s = Mul(i, prime) h = Mul(s, prime)", [1000003**2, 2 * 1000003**2]),
        ("c = Constant<value_ints = [5000000000, 7]>() h = Div(c, i)", [5e9, 3]),
        ("n = Size(x) h = Mul(n, big)", [2**41]),
    ],
)
def test_integers_keep_their_64_bits(body, expected):
    text = f"""(float[1, 2] x) => (float y) <int64 big = {{{2**40}}}, int64 prime = {{1000003}}> {{
        i = Cast<to = 7>(x) {body} y = Cast<to = 1>(h)
    }}"""
    found = predicted(jrb.from_onnx(build(text)), np.float32([[1, 2]]))
    np.testing.assert_array_equal(found.ravel(), np.float32(expected))


def test_one_hot_gives_its_two_values_exactly():
    text = """(float[1] x) => (float[1, 3] y) <int64 depth = {3}, float[2] values = {-1e30, 1}> {
        y = OneHot(x, depth, values)
    }"""
    found = predicted(jrb.from_onnx(build(text)), np.float32([1]))
    np.testing.assert_array_equal(found, np.float32([[-1e30, 1, -1e30]]))


def test_a_norm_has_a_gradient_at_zero():
    model = jrb.from_onnx(build("(float[1, 2] x) => (float[1, 1] y) { y = ReduceL2(x) }"))
    slopes = jax.grad(lambda x: model(x).sum())(np.float32([[0, 0], [3, 4]]))
    np.testing.assert_allclose(slopes, [[0, 0], [0.6, 0.8]], 1e-6)


@pytest.mark.parametrize(("batch", "rows"), [("1", 3), ("4", 7)])
def test_the_original_is_onnxruntime_with_the_translations_gradient(batch, rows):
    proto, x = convnet(batch=batch), IMAGES[:rows]
    model = jrb.from_onnx(proto)
    assert model.original.on_host
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    parts = np.split(IMAGES, len(IMAGES) // int(batch))
    expected = np.concatenate([session.run(None, {"x": part})[0] for part in parts])
    np.testing.assert_array_equal(predicted(model.original, x), expected[:rows])
    ours, theirs = (jax.grad(lambda x, m=m: m(x)[:, 0].sum())(x) for m in (model, model.original))
    np.testing.assert_allclose(theirs, ours, atol=1e-6)


def test_the_original_takes_a_context_and_probabilities():
    proto = build(
        HASHED.replace("y = Add(x, bias)", "z = Add(x, bias) y = Softmax(z)"), table=(97, 2)
    )
    model = jrb.from_onnx(proto, output="probabilities")
    x, ids = IMAGES[:, 0, 0, :2], 1000 * np.arange(16)
    table = onnx.numpy_helper.to_array(proto.graph.initializer[-1])
    expected = jax.nn.log_softmax(x + table[ids * 1000003 % 97])
    for each in (model, model.original):
        np.testing.assert_allclose(predicted(each, x, {"ids": ids}), expected, 1e-5, 1e-6)


def test_the_original_computes_doubles_as_doubles():
    text = """(double[1, 2] x) => (double[1, 2] y) <double[2] offset = {1e9, 1e9}> {
        shifted = Add(x, offset)
        y = Sub(shifted, offset)
    }"""
    x = np.float32([[0.25, 0.5]])
    np.testing.assert_array_equal(predicted(jrb.from_onnx(build(text)).original, x), x)


def test_each_load_keeps_its_own_original_though_the_file_is_replaced(tmp_path):
    models = []
    for seed in (0, 1):
        (tmp_path / "weights").write_bytes(b"")
        external = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
        onnx.save(convnet(seed=seed), tmp_path / "model.onnx", **external)
        models.append(jrb.from_onnx(tmp_path / "model.onnx"))
    assert models[0].function == models[1].function
    for seed, model in enumerate(models):
        expected = runtime_scores(convnet(seed=seed), IMAGES)
        np.testing.assert_allclose(predicted(model.original, IMAGES), expected, 1e-5, 1e-5)


def test_the_file_has_no_say_over_other_weights():
    model = jrb.from_onnx(convnet())
    assert jax.device_get(model).current().original is model.original
    trained = eqx.tree_at(lambda m: m.weights["dense"], model, -model.weights["dense"]).current()
    assert trained.original is None
    np.testing.assert_allclose(trained(IMAGES), -model(IMAGES), 1e-6)


def test_a_file_that_onnxruntime_cannot_load_says_so():
    proto = convnet()
    proto.ir_version = 999
    model = jrb.from_onnx(proto)
    assert model.original is None
    assert "onnxruntime cannot load it" in model.note


@pytest.mark.integration
def test_an_evaluation_with_64_bit_hashes_is_exact():
    proto = build(HASHED, table=(97, 2))
    rng = np.random.default_rng(0)
    x, ids = rng.random((64, 2), np.float32), rng.integers(10**6, size=64)
    logits = x + onnx.numpy_helper.to_array(proto.graph.initializer[-1])[ids * 1000003 % 97]
    threat = jrb.Linf(0.25, bounds=None)
    report = jrb.evaluate(
        jrb.from_onnx(proto), threat, x, logits.argmax(1), context=ids, key=KEY, preset="quick"
    )
    assert report.reportable
    np.testing.assert_array_equal(report.examples.success, np.ptp(logits, axis=1) < 0.5)
