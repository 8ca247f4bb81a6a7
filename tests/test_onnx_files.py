"""Reading ONNX files, and refusing those that are damaged or cannot be translated."""

import sys

import numpy as np
import onnx
import pytest

import jaxrobust as jrb
from tests.onnx_models import IMAGES, build, convnet, runtime_scores

SIGNATURE = "(float[1, 4] x) => (float[1, 4] y)"


@pytest.fixture
def external(tmp_path):
    """A model whose weights are in a file beside it."""
    (folder := tmp_path / "model").mkdir()
    options = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    onnx.save(convnet(), folder / "model.onnx", **options)
    return folder / "model.onnx"


def test_every_form_of_one_model_gives_the_same_scores(external):
    untidy = convnet()
    for tensor in untidy.graph.initializer:
        listed = onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        untidy.graph.input.insert(0, listed)
    untidy.graph.node.reverse()
    untidy.graph.node.append(onnx.helper.make_node("Unused", ["y"], ["z"], domain="custom"))
    before, expected = untidy.SerializeToString(), runtime_scores(convnet(), IMAGES)
    for source in (external, str(external), convnet().SerializeToString(), untidy):
        np.testing.assert_allclose(jrb.from_onnx(source)(IMAGES), expected, 1e-5, 1e-5)
    assert untidy.SerializeToString() == before


def test_external_data_must_be_whole(external):
    with pytest.raises(jrb.InputError, match="stored in another file"):
        jrb.from_onnx(external.read_bytes())
    weights = external.with_name("weights")
    weights.write_bytes(weights.read_bytes()[:-4])
    with pytest.raises(jrb.InputError, match="external data"):
        jrb.from_onnx(external)
    weights.unlink()
    with pytest.raises(jrb.InputError, match="external data"):
        jrb.from_onnx(external)


@pytest.mark.parametrize("route", ["parent", "absolute", "link"])
def test_external_data_cannot_lie_outside_the_folder(external, tmp_path, route):
    outside = external.with_name("weights").rename(tmp_path / "weights")
    if route == "link":
        external.with_name("weights").symlink_to(outside)
    location = {"parent": "../weights", "absolute": str(outside), "link": "weights"}[route]
    proto = onnx.load(external, load_external_data=False)
    for tensor in proto.graph.initializer:
        for entry in tensor.external_data:
            entry.value = location if entry.key == "location" else entry.value
    external.write_bytes(proto.SerializeToString())
    with pytest.raises(jrb.InputError, match="in the model's folder"):
        jrb.from_onnx(external)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "not an ONNX model"),
        (b"<!DOCTYPE html>", "not an ONNX model"),
        (convnet().SerializeToString()[:900], r"cut short \(900 bytes\)"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("absent.onnx", "absent.onnx cannot be read"),
        (convnet().graph, "got a GraphProto"),
        (build(SIGNATURE + "{y = Relu(x)}", opset=6), "opset 6"),
    ],
    ids=["empty", "page", "cut", "pointer", "absent", "graph", "opset"],
)
def test_what_is_not_a_model_that_can_be_read(source, message):
    with pytest.raises(jrb.InputError, match=message):
        jrb.from_onnx(source)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SIGNATURE + "{h = custom.Relu(x) y = Det(h)}", "not supported: Det, custom.Relu"),
        (SIGNATURE + "{y = Relu<leak = 0.1>(x)}", "Relu node 'y'.*'leak'"),
        (SIGNATURE + "{y = Cast<to = 8>(x)}", "Cast node 'y'.*STRING"),
        (SIGNATURE + "{s = Cast<to = 7>(x) y = Reshape(x, s)}", "Reshape.*values of 'x'"),
        (SIGNATURE + "{y = MatMul(x, x)}", r"MatMul node 'y' cannot be applied to float32\[1, 4\]"),
        (SIGNATURE + "{y = Relu(h)}", "nothing defines 'h'"),
        (SIGNATURE + "{y = Relu(x) y = Neg(x)}", "'y' is defined twice"),
        (SIGNATURE + "{h = Add(x, y) y = Relu(h)}", "depends on itself"),
        ("(float[1] x) => (float[1] y, float[1] z) {y = Relu(x) z = Neg(x)}", "extract_model"),
        ("(int64[1, 4] x) => (float[1, 4] y) {y = Cast<to = 1>(x)}", "floats or bytes"),
    ],
)
def test_a_graph_that_cannot_be_translated_is_refused_at_once(text, message):
    with pytest.raises(jrb.InputError, match=message):
        jrb.from_onnx(build(text))


def test_a_tensor_that_is_cut_short_is_named():
    proto = convnet()
    proto.graph.initializer[-1].raw_data = bytes(8)
    with pytest.raises(jrb.InputError, match="'dense' cannot be read"):
        jrb.from_onnx(proto)


def test_a_changed_byte_gives_a_model_or_a_refusal():
    data, rng = convnet().SerializeToString(), np.random.default_rng(0)
    refused = 0
    for position in [*range(0, 400, 3), *range(-70, 0, 2)]:  # The weights lie between.
        damaged = bytearray(data)
        damaged[position] = rng.integers(256)
        try:
            jrb.from_onnx(bytes(damaged))
        except jrb.InputError:
            refused += 1
    assert refused > 100


def test_without_onnx_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(jrb.InputError, match=r"jaxrobust\[onnx\]"):
        jrb.from_onnx("model.onnx")
