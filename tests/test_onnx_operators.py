"""Every operator that we list, on the cases of ONNX's own backend test suite."""

import collections
import functools
import re
import warnings
from pathlib import Path

import jax
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.backend.test.loader import load_model_tests

import jaxrobust as jrb
from jaxrobust.importers.onnx.files import load_proto
from jaxrobust.importers.onnx.graph import Graph
from jaxrobust.importers.onnx.operators import OPERATORS
from jaxrobust.importers.onnx.reader import read_graph

LISTED = sorted([*OPERATORS, "Constant"])
# The cases of what the manual says is refused, and what the refusal must say.
REFUSED = {
    "training_dropout": "training mode",
    "maxpool_with_argmax": "outputs .* are not supported",
    "resize_tf_crop_and_resize": "tf_crop_and_resize",
}
# The suite counts as padding what overhangs in ceil_mode. onnxruntime, and PyTorch, do not.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


@functools.cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        suite = load_model_tests(kind="node")
    by_operator = collections.defaultdict(list)
    for case in suite:
        if "_expanded" not in case.name and takes_supported_tensors(case.model.graph):
            by_operator[case.model.graph.node[0].op_type].append(case)
    return by_operator


def takes_supported_tensors(graph):
    """Not strings, sequences, or numbers of fewer than 8 bits or floats of 8."""
    names = [
        onnx.TensorProto.DataType.Name(value.type.tensor_type.elem_type)
        for value in (*graph.input, *graph.output)
    ]
    return all(re.fullmatch("U?INT(8|16|32|64)|B?FLOAT(16)?|DOUBLE|BOOL", name) for name in names)


def arrays(values):
    tensor = onnx.TensorProto
    return [onnx.numpy_helper.to_array(v) if isinstance(v, tensor) else np.array(v) for v in values]


def translate(case):
    """The case's graph and its weights, with every input stored as an initializer."""
    proto = load_proto(case.model.SerializeToString())
    # A case has the opset of its operator's last change, which for a few is older than we read.
    proto.opset_import[0].version = max(proto.opset_import[0].version, 7)
    for value, array in zip(proto.graph.input, arrays(case.data_sets[0][0]), strict=True):
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
    return read_graph(proto, [value.name for value in proto.graph.output])


def expected_outputs(case):
    inputs, outputs = case.data_sets[0]
    if case.name == DISPUTED:
        session = onnxruntime.InferenceSession(case.model.SerializeToString())
        return session.run(None, {"x": inputs[0]})
    return arrays(outputs)


def test_the_manual_lists_these_operators():
    page = (Path(__file__).parents[1] / "docs/onnx.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| \w+ \| (.+) \|$", page.partition("## Operators")[2], re.MULTILINE)
    unqualified = [name.rpartition(".")[2] for name in LISTED]
    assert sorted(", ".join(rows[1:]).split(", ")) == sorted(unqualified)


@pytest.mark.parametrize("name", [name for name in LISTED if "." not in name])
def test_the_standards_own_cases(name):
    accepted = [case for case in cases()[name] if not re.search("|".join(REFUSED), case.name)]
    assert accepted
    with jax.enable_x64():
        graphs, weights = zip(*map(translate, accepted), strict=True)
        # One program for all of an operator's cases, since compiling is nearly all of the time.
        results = jax.jit(lambda weights: list(map(Graph.run, graphs, weights)))(weights)
    for case, outputs in zip(accepted, results, strict=True):
        for found, expected in zip(outputs, expected_outputs(case), strict=True):
            assert (found.dtype, found.shape) == (expected.dtype, expected.shape), case.name
            if jax.numpy.issubdtype(expected.dtype, np.floating):
                # The suite's runner allows bfloat16 two units in the last place.
                rtol = 2**-6 if expected.dtype.name == "bfloat16" else case.rtol
                found, expected = np.asarray(found, float), np.asarray(expected, float)
                np.testing.assert_allclose(found, expected, rtol, case.atol, err_msg=case.name)
            else:
                np.testing.assert_array_equal(found, expected, err_msg=case.name)


@pytest.mark.parametrize("names", REFUSED)
def test_cases_that_are_refused_say_why(names):
    refused = [case for name in LISTED for case in cases()[name] if re.search(names, case.name)]
    assert refused
    for graph, weights in map(translate, refused):
        with pytest.raises(jrb.InputError, match=REFUSED[names]):
            jax.eval_shape(graph.run, weights)
