"""`jaxrobust vnnlib`: reading properties, and answers that are known in closed form."""

import re

import numpy as np
import onnx
import pytest

import jaxrobust as jrb
from jaxrobust import cli
from jaxrobust.vnnlib import solver, syntax
from jaxrobust.vnnlib.reader import read_property
from tests import onnx_models

DECLARED = "".join(f"(declare-const {name} Real)\n" for name in ("X_0", "X_1", "Y_0", "Y_1"))
BOX = "(assert (and (>= X_0 -1) (<= X_0 0.7) (>= X_1 -1) (<= X_1 1)))\n"


def read(tmp_path, text):
    (tmp_path / "p.vnnlib").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_property(tmp_path / "p.vnnlib")


def test_a_file_is_read_however_it_is_spelled(tmp_path):
    text = f"""; Propriété (1
        (set-logic QF_LRA){DECLARED.replace("const X_1", "fun X_1 ()")}
        (assert (<= (- 0.5) X_0 +2.5E-1)) ; )
        (assert\t(= X_1 (/ 1 4)))
        (assert (> (* 2 Y_0) (+ Y_1 (- 3. .5))))
        (check-sat)"""
    for data in (text.encode("latin-1"), text.replace("\n", "\r\n").encode("utf-8-sig")):
        (case,) = read(tmp_path, data).cases
        assert (case.low.tolist(), case.high.tolist()) == ([-0.5, 0.25], [0.25, 0.25])
        assert case.directions.tolist() == [[2, -1]]
        assert case.limits.tolist() == [np.nextafter(2.5, 3)]


def random_formula(rng, depth):
    """Its text, and its truth at each of some points."""
    if not depth:
        left, right = rng.choice([(0, -1), (-1, 1), (2, 3), (3, -1), (-1, 2)])
        number = int(rng.integers(-1, 2))
        words = ["X_0", "X_1", "Y_0", "Y_1", f"(- {-number})" if number < 0 else f"{number}.0"]
        values = [*POINTS.T, number]
        compare = {"<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal}
        head = rng.choice(list(compare))
        return f"({head} {words[left]} {words[right]})", compare[head](values[left], values[right])
    texts, truths = zip(*(random_formula(rng, depth - 1) for _ in range(2)), strict=True)
    head, combine = [("and", np.all), ("or", np.any)][rng.integers(2)]
    return f"({head} {' '.join(texts)})", combine(truths, axis=0)


POINTS = np.random.default_rng(0).integers(-2, 3, (400, 4)) / 2


def test_the_cases_hold_just_the_points_that_a_random_formula_does(tmp_path):
    for seed in range(100):
        text, truth = random_formula(np.random.default_rng(seed), 3)
        held = np.zeros(len(POINTS), bool)
        x, y = POINTS[:, :2], POINTS[:, 2:]
        for low, high, directions, limits in read(
            tmp_path, f"{DECLARED}{BOX}(assert {text})"
        ).cases:
            held |= ((low <= x) & (x <= high)).all(1) & (y @ directions.T >= limits).all(1)
        np.testing.assert_array_equal(held, truth & (x[:, 0] <= 0.7))


def test_a_damaged_file_is_read_or_gets_a_message_with_a_line(tmp_path):
    rng = np.random.default_rng(0)
    words = re.findall(r"[()]|[^\s()]+", DECLARED + BOX + "(assert (or (<= (* 2 Y_0) (- Y_1))))")
    messages = []
    for _ in range(500):
        damaged = list(words)
        damaged[rng.integers(len(words))] = rng.choice([*words, "", "1e999", "nan", "()", "/"])
        try:
            read(tmp_path, " ".join(damaged))
        except jrb.InputError as error:
            messages.append(str(error))
    assert len(messages) > 400
    assert all("p.vnnlib, line 1: " in message for message in messages)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (BOX + "(assert (<= Y_0 0)", "line 6: a parenthesis .* never closed"),
        (BOX + "(assert (<= Y_0 0)))", r"line 6: '\)' is outside"),
        (BOX + "(assert (<= Y_2 0))", "line 6: 'Y_2' is neither"),
        (BOX + "(assert (<= Y_0 0,5))", "line 6: '0,5' is neither"),
        (BOX + "(assert\n(not (<= Y_0 0)))", "line 7: .*not.* is not supported"),
        (BOX + "(assert (<= (* Y_0 Y_1) 0))", "line 6: .* is linear"),
        (BOX + "(assert (<= X_0 X_1))", "line 6: an input can only"),
        (BOX + "(declare-const X_3 Real)", "line 6: X_2 is never declared"),
        ("(assert (<= 0 X_0 1))", "line 2: X_1 needs a lower and an upper bound"),
        (BOX + "(assert " + "(and " * 64, "line 6: .* more than 64 deep"),
        (BOX + "(assert (or (<= Y_0 0) (<= Y_1 0)))\n" * 99, "line 19: .* more than 10,000 cases"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_fault_is_named_with_its_line(tmp_path, text, words):
    with pytest.raises(jrb.InputError, match=words):
        read(tmp_path, DECLARED + text)


def test_a_file_that_is_too_large_or_not_text_is_refused(tmp_path, monkeypatch):
    with pytest.raises(jrb.InputError, match="not UTF-8"):
        read(tmp_path, DECLARED.encode("utf-16"))
    monkeypatch.setattr(syntax, "MOST_BYTES", 10)
    with pytest.raises(jrb.InputError, match="larger than the limit"):
        read(tmp_path, DECLARED)


def network(last="Identity"):
    """Y_0 is |X_0| + |X_1|, and Y_1 is X_0."""
    return onnx_models.build(f"""(float[1, 2] x) => (float[1, 2] y)
        <float[2, 4] first = {{1, -1, 0, 0, 0, 0, 1, -1}},
         float[4, 2] second = {{1, 1, 1, -1, 1, 0, 1, 0}}> {{
        mixed = MatMul(x, first)
        hidden = Relu(mixed)
        sums = MatMul(hidden, second)
        y = {last}(sums)
    }}""")


@pytest.fixture
def command(tmp_path, capsys):
    def call(text, *options, proto=None):
        onnx.save(proto or network(), tmp_path / "n.onnx")
        (tmp_path / "p.vnnlib").write_text(DECLARED + text)
        status = cli.main(
            ["vnnlib", str(tmp_path / "n.onnx"), str(tmp_path / "p.vnnlib"), *options]
        )
        printed = capsys.readouterr()
        values = np.array(re.findall(r"\([XY]_\d (\S+?)\)", printed.out), float)
        return status, printed.out.partition("\n")[0], values, printed.err

    return call


@pytest.mark.integration
def test_a_counterexample_is_a_float32_in_its_box_that_onnxruntime_confirms(command):
    boxes = "(and (<= -1 X_0 0) (<= -1 X_1 1)) (and (<= 0.2 X_0 0.3) (<= 0 X_1 0.1))"
    status, word, values, _ = command(f"(assert (or {boxes})) (assert (>= Y_1 0.2999))")
    x, y = values[:2], values[2:]
    assert (status, word) == (0, "sat")
    assert 0.2999 <= x[0] <= 0.3 < float(np.float32(0.3))
    assert 0 <= x[1] <= 0.1
    np.testing.assert_array_equal(np.float32(x), x)
    np.testing.assert_array_equal(onnx_models.runtime_scores(network(), np.float32([x]))[0], y)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("unsafe", "word"),
    [
        ("(or (>= Y_0 2.01) (<= Y_0 -0.01))", "unsat"),
        ("(and (<= Y_0 0.4) (>= Y_1 0.5))", "unsat"),
        ("(>= X_0 0.8)", "unsat"),
        ("(>= Y_0 2)", "sat"),
        ("(> Y_0 2)", "unknown"),
        ("(and (= X_0 0.1) (>= Y_0 1))", "sat"),
    ],
)
def test_the_answer_is_the_true_one_or_unknown(command, unsafe, word):
    assert command(f"{BOX}(assert {unsafe})")[:2] == (0, word)


@pytest.mark.integration
def test_splitting_finds_what_the_attack_misses(command, monkeypatch):
    monkeypatch.setattr(solver._Solver, "attack", lambda self, cases: None)
    _, word, values, _ = command(BOX + "(assert (and (<= Y_0 0.301) (>= Y_1 0.3)))")
    assert word == "sat"
    np.testing.assert_allclose(values[:2], [0.3, 0], atol=1.1e-3)


@pytest.mark.integration
def test_a_point_that_onnxruntime_does_not_confirm_is_no_answer(command, monkeypatch):
    monkeypatch.setattr(solver._Solver, "_outputs", lambda self, inputs: np.zeros(2))
    assert command(BOX + "(assert (>= Y_0 1))")[1] == "unknown"


@pytest.mark.integration
def test_an_operation_without_a_bound_is_unknown_and_says_why(command):
    _, word, _, said = command(BOX + "(assert (>= Y_0 2))", proto=network("Sin"))
    assert word == "unknown"
    assert "no rule to bound 'sin'" in said


def test_a_timeout_and_a_property_of_another_network(command):
    assert command(BOX + "(assert (>= Y_0 1))", "--timeout", "0")[:2] == (0, "timeout")
    status, _, _, said = command(BOX + "(declare-const Y_2 Real)")
    assert status == 2
    assert "has 2 outputs, but the property has 3" in said
