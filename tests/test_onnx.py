"""Whole ONNX models against onnxruntime, and under attack."""

import jax
import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import jaxrobust as jrb
from tests.models import KEY
from tests.onnx_models import IMAGES, build, convnet, runtime_scores

SIGNATURE = "(float[1, 3, 8, 8] x) => (float[1, ?] y)"


def scores(proto, x=IMAGES):
    return jax.jit(lambda model, x: model(x))(jrb.from_onnx(proto), x)


def assert_agrees(proto, x=IMAGES):
    np.testing.assert_allclose(scores(proto, x), runtime_scores(proto, x), 1e-5, 1e-5)


@pytest.mark.parametrize(("batch", "rows"), [(1, 0), (1, 1), (1, 7), (4, 1), (4, 7)])
def test_any_number_of_rows_fits_a_fixed_batch(batch, rows):
    expected = runtime_scores(convnet(batch=batch), IMAGES, batch)[:rows]
    np.testing.assert_allclose(scores(convnet(batch=batch), IMAGES[:rows]), expected, 1e-5, 1e-5)


def test_rows_stay_apart_where_a_graph_would_mix_them():
    mixing = (
        "(float[N, 3, 8, 8] x) => (float[N, ?] y) {m = ReduceMean(x) d = Sub(x, m) y = Flatten(d)}"
    )
    assert_agrees(build(mixing))


def test_shapes_that_a_graph_computes_are_known_under_jit():
    text = """(float[N, 3, H, W] x) => (float[N, ?] y)
        <int64[1] zero = {0}, int64[1] two = {2}, int64[1] end = {9223372036854775807}> {
        shape = Shape(x)
        leading = Slice(shape, zero, two)
        size = Slice(shape, two, end)
        smaller = Div(size, two)
        sizes = Concat<axis = 0>(leading, smaller)
        resized = Resize<mode = "linear">(x, , , sizes)
        rest = Constant<value_ints = [-1]>()
        rows = Gather(shape, zero)
        flat = Concat<axis = 0>(rows, rest)
        y = Reshape(resized, flat)
    }"""
    assert_agrees(build(text))
    assert_agrees(build(text), IMAGES[..., :6])


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, "h = Upsample<scales = [1.0, 1.0, 2.0, 1.5]>(x)"),
        (7, 'h = Upsample<scales = [1.0, 1.0, 2.0, 1.5], mode = "linear">(x)'),
        (9, "h = Softmax<axis = 2>(x)"),
        (9, "h = Clip<min = 0.25, max = 0.5>(x)"),
        (9, "h = Pad<pads = [0, 0, 1, 2, 0, 0, 0, 1], value = 0.5>(x)"),
        (9, "h = Slice<starts = [1], ends = [-1], axes = [2]>(x)"),
        (9, "m = ReduceSum<axes = [2], keepdims = 0>(x) h = Unsqueeze<axes = [3]>(m)"),
        (9, "a, h = Split<axis = 2>(x)"),
        (9, "h, i = TopK<k = 3>(x)"),
        (9, "h = Dropout<ratio = 0.5>(x)"),
        (10, "s = Constant<value = float[4] {1, 1, 0.7, 1.7}>() h = Resize(x, s)"),
        (11, "h = LogSoftmax(x)"),
    ],
)
def test_old_opsets(opset, body):
    assert_agrees(build(f"{SIGNATURE} {{ {body} y = Flatten(h) }}", opset))


def test_a_channels_last_graph_of_bytes_that_ends_in_a_softmax():
    text = """(uint8[1, 8, 8, 3] x) => (float[1, 4, 1, 1] y) <float top = {255}> {
        floats = Cast<to = 1>(x)
        scaled = Div(floats, top)
        image = Transpose<perm = [0, 3, 1, 2]>(scaled)
        logits = Conv(image, kernel)
        y = Softmax<axis = 1>(logits)
    }"""
    proto, x = build(text, kernel=(4, 3, 8, 8)), 255 * np.moveaxis(IMAGES, 1, -1)
    model = jrb.from_onnx(proto, output="probabilities")
    expected = runtime_scores(proto, np.rint(x).astype(np.uint8))
    np.testing.assert_allclose(np.exp(model(x)), expected, 1e-5)
    with pytest.raises(jrb.InputError, match=r"channels last: use np.moveaxis\(x, 1, -1\)"):
        model(IMAGES)


def test_a_graph_with_no_batch_axis_and_labels_beside_its_scores():
    text = "(float[5] x) => (int64 label, float[3] y) { y = MatMul(w, x) label = ArgMax(y) }"
    proto, x = build(text, w=(3, 5)), IMAGES[:, 0, 0, :5]
    w = onnx.numpy_helper.to_array(proto.graph.initializer[0])
    np.testing.assert_allclose(scores(proto, x), x @ w.T, 1e-5, 1e-6)


def test_a_models_own_functions_are_inlined():
    text = f"""{SIGNATURE} {{ h = custom.Square(x) y = Flatten(h) }}
        <domain: "custom", opset_import: ["": 13]> Square (a) => (b) {{ b = Mul(a, a) }}"""
    assert_agrees(build(text))


def test_weights_are_leaves_so_new_ones_compile_nothing():
    traces = []
    predict = jax.jit(lambda model: traces.append(None) or model(IMAGES))
    for seed in (0, 1):
        model = jrb.from_onnx(proto := convnet(seed=seed))
        np.testing.assert_allclose(predict(model), runtime_scores(proto, IMAGES), 1e-5, 1e-5)
    assert set(model.weights) == {"kernel", "dense", "half"}
    assert len(traces) == 1


def test_the_gradient_is_sound_and_nothing_obstructs_it():
    model = jrb.from_onnx(convnet("LogSoftmax"))
    assert jrb.check_gradient(
        model, IMAGES, scores(convnet("LogSoftmax")).argmax(1), key=KEY
    ).passed
    assert not jrb.find_obstacles(jrb.from_onnx(convnet()), IMAGES)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = ({"x": row[None]} for row in IMAGES)

    def get_next(self):
        return next(self.feeds, None)


def quantised(kind, folder):
    paths = folder / "float.onnx", folder / "int8.onnx"
    onnx.save(convnet(), paths[0])
    if kind == "dynamic":
        quantization.quantize_dynamic(*paths, weight_type=quantization.QuantType.QUInt8)
    else:
        # With the whole range, onnxruntime's int8 kernels saturate on some processors.
        quantization.quantize_static(*paths, Calibration(), per_channel=True, reduce_range=True)
    return onnx.load(paths[1])


def test_dynamic_quantisation_takes_each_rows_own_range(tmp_path):
    assert_agrees(quantised("dynamic", tmp_path))


@pytest.mark.parametrize("kind", ["QDQ", "binarised"])
def test_a_repair_finds_flips_that_replay_in_onnxruntime(kind, tmp_path):
    proto = convnet("Sign") if kind == "binarised" else quantised(kind, tmp_path)
    model, y = jrb.from_onnx(proto), runtime_scores(proto, IMAGES).argmax(1)
    assert_agrees(proto)
    search_model = jrb.repair(model, IMAGES)
    result = jrb.run(jrb.PGD(), model, jrb.Linf(0.2), IMAGES, y, key=KEY, search_model=search_model)
    assert result.success.all()
    assert (runtime_scores(proto, result.x_adv).argmax(1) != y).all()
