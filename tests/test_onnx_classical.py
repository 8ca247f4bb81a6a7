"""Graphs as skl2onnx writes them, against onnxruntime."""

import re

import numpy as np
import onnx.parser
import onnxruntime
import pytest
from scipy import special

import jaxrobust as jrb
from tests.models import KEY

X = np.random.default_rng(0).random((16, 2), np.float32)
LINEAR = "coefficients = [1.0, -2.0, 0.5, 3.0, -1.0, 1.0], intercepts = [1.0, -1.0, 0.5]"
STUMP = """classlabels_int64s = [0, 1], class_ids = [0, 1, 0, 1], class_nodeids = [1, 1, 2, 2],
    class_treeids = [0, 0, 0, 0], class_weights = [1.0, 0.0, 0.0, 1.0], nodes_nodeids = [0, 1, 2],
    nodes_treeids = [0, 0, 0], nodes_featureids = [0, 0, 0], nodes_values = [0.5, 0.0, 0.0],
    nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"], nodes_truenodeids = [1, 0, 0],
    nodes_falsenodeids = [2, 0, 0]"""


def graph(outputs, body, dtype="float"):
    header = '<ir_version: 8, opset_import: ["": 13, "ai.onnx.ml": 1]>'
    text = f"{header} graph ({dtype}[N, 2] X) => ({outputs}) {{ {body} }}"
    return onnx.parser.parse_model(text.replace("@", "ai.onnx.ml."))


def session_of(proto):
    return onnxruntime.InferenceSession(proto.SerializeToString())


@pytest.mark.parametrize(
    "body",
    [
        "y = @Scaler<offset = [0.5, 0.25], scale = [2.0, 3.0]>(X)",
        'h = Log(X) y = @Normalizer<norm = "L1">(h)',
        'h = Floor(X) y = @Normalizer<norm = "L2">(h)',
        'y = @Normalizer<norm = "L2">(X)',
        'h = Log(X) y = @Normalizer<norm = "MAX">(h)',
        "h = Round(X) y = @Imputer<imputed_value_floats = [3.0, 4.0], "
        "replaced_value_float = 0.0>(h)",
        "i = Constant<value_ints = [1]>() y = @ArrayFeatureExtractor(X, i)",
        f"y = @LinearRegressor<{LINEAR}, targets = 3>(X)",
        f'l, y = @LinearClassifier<{LINEAR}, classlabels_strings = ["a", "b", "c"]>(X)',
        f"l, y = @LinearClassifier<{LINEAR}, classlabels_ints = [0, 1, 2], "
        'post_transform = "LOGISTIC">(X)',
    ],
)
def test_operators(body):
    proto = graph("float[N, ?] y", body)
    (expected,) = session_of(proto).run(None, {"X": X})
    np.testing.assert_allclose(jrb.from_onnx(proto)(X), expected, 1e-5, 1e-6)


def test_a_logistic_regression_with_its_zip_map():
    proto = graph(
        "int64[N] label, seq(map(int64, float)) chances",
        f"""label, p = @LinearClassifier<
            {LINEAR}, classlabels_ints = [0, 1, 2], post_transform = "SOFTMAX">(X)
        chances = @ZipMap<classlabels_int64s = [0, 1, 2]>(p)""",
    )
    expected = [list(row.values()) for row in session_of(proto).run(["chances"], {"X": X})[0]]
    before = proto.SerializeToString()
    model = jrb.from_onnx(proto, output="probabilities")
    for each in (model, model.original):
        np.testing.assert_allclose(np.exp(each(X)), expected, 1e-5)
    assert proto.SerializeToString() == before


def test_a_zip_map_of_doubles_still_runs_in_onnxruntime():
    body = "p = Softmax(X) chances = @ZipMap<classlabels_int64s = [0, 1]>(p)"
    model = jrb.from_onnx(graph("seq(map(int64, double)) chances", body, "double"))
    np.testing.assert_allclose(model.original(X), special.softmax(X, axis=1), 1e-6)


@pytest.mark.parametrize(
    ("dtype", "output", "last"),
    [
        ("double", "float[N, 2] chances", "Identity"),
        ("float", "seq(map(int64, float)) chances", "@ZipMap<classlabels_int64s = [0, 1]>"),
    ],
)
def test_a_tree_is_refused_with_an_oracle_that_works(dtype, output, last):
    body = f"label, p = @TreeEnsembleClassifier<{STUMP}>(X) chances = {last}(p)"
    proto = graph(f"int64[N] label, {output}", body, dtype)
    with pytest.raises(jrb.InputError, match="TreeEnsembleClassifier") as refusal:
        jrb.from_onnx(proto)
    advice = re.search(r'jrb\.Oracle\(.*"logits"\)', str(refusal.value))[0]
    oracle = eval(
        advice.replace("logits", "probabilities"), {"jrb": jrb, "session": session_of(proto)}
    )
    y = X[:, 0] > 0.5
    report = jrb.evaluate_queries(oracle, jrb.Linf(0.2), X, y, key=KEY, budget=60)
    np.testing.assert_array_equal(report.examples.success, abs(X[:, 0] - 0.5) < 0.2)
