import jax
import numpy as np
import pytest

import jaxrobust as jrb
from jaxrobust.host.oracle_fidelity import oracle_fidelity
from tests.models import KEY, cnn, convnet
from tests.rounding import BFLOAT16, TF32, rounded_cnn

MODEL, X, Y = cnn(rows=64)
WEIGHTS = MODEL.weights


def int8(w):
    step = np.abs(w).max() / 127
    return np.round(w / step) * step


def resized(x):
    return jax.image.resize(jax.image.resize(x, (len(x), 10, 10, 3), "linear"), x.shape, "linear")


DEPLOYED = {
    "an old checkpoint": lambda x: convnet([w + 0.01 * np.sin(100 * w) for w in WEIGHTS], x),
    "a quantised export": lambda x: convnet([int8(w) for w in WEIGHTS], x),
    "a missing resize": lambda x: convnet(WEIGHTS, resized(x)),
    "a double normalisation": lambda x: convnet(WEIGHTS, (x - 0.5) / 0.25),
}
FORMS = {"logits": lambda z: z + 3, "probabilities": jax.nn.softmax, "log": jax.nn.log_softmax}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", DEPLOYED)
def test_a_different_deployed_system_is_caught(name, form):
    assert jrb.check_fidelity(MODEL, lambda x: FORMS[form](DEPLOYED[name](x)), X).verdict == "fail"


@pytest.mark.parametrize("form", FORMS)
def test_the_same_system_passes_in_any_form(form):
    jrb.testing.assert_fidelity(MODEL, lambda x: FORMS[form](MODEL(x)), X, batch=24)


def test_labels_need_enough_rows():
    def labels(x):
        return MODEL(x).argmax(1)

    assert jrb.check_fidelity(MODEL, labels, X).verdict == "pass"
    assert jrb.check_fidelity(MODEL, labels, X[:8]).verdict == "inconclusive"
    with pytest.raises(AssertionError, match="different labels on 8"):
        jrb.testing.assert_fidelity(MODEL, lambda x: (labels(x) + 1) % 5, X[:8])
    with pytest.raises(jrb.InputError, match="output="):
        jrb.check_fidelity(MODEL, lambda x: labels(x).astype(float), X)


def test_evaluate_stops_on_a_failure_that_the_gradient_check_cannot_see():
    assert jrb.check_gradient(MODEL, X, Y, key=KEY).verdict == "pass"
    deployed = DEPLOYED["a quantised export"]
    report = jrb.evaluate(MODEL, jrb.Linf(0.1), X, Y, key=KEY, deployed=deployed)
    assert report.checks["fidelity"].verdict == "fail"
    assert not report.reportable
    assert (report.attacks, report.cost.backwards) == ((), 0)


@pytest.mark.parametrize("form", [*FORMS, "labels"])
@pytest.mark.parametrize("bits", [TF32, BFLOAT16])
def test_a_wrapper_whose_matmuls_round_passes(bits, form):
    answer = FORMS.get(form, lambda z: z.argmax(1))
    assert jrb.check_fidelity(rounded_cnn(bits), lambda x: answer(MODEL(x)), X).verdict == "pass"


@pytest.mark.parametrize("bits", [TF32, BFLOAT16])
def test_a_deployed_system_whose_matmuls_round_passes_unless_a_tolerance_forbids(bits):
    assert jrb.check_fidelity(MODEL, rounded_cnn(bits), X).verdict == "pass"
    assert jrb.check_fidelity(MODEL, rounded_cnn(bits), X, tolerance=1e-4).verdict == "fail"


@pytest.mark.parametrize("name", DEPLOYED)
def test_tf32_hides_no_different_system(name):
    assert jrb.check_fidelity(rounded_cnn(TF32), DEPLOYED[name], X).verdict == "fail"


def test_a_small_gap_that_no_noise_explains_fails():
    check = jrb.check_fidelity(MODEL, lambda x: 1.003 * MODEL(x), X)
    assert (check.verdict, check.evidence["tolerance"]) == ("fail", 1e-3)


def test_the_noise_of_quantised_activations_excuses_nothing():
    assert jrb.check_fidelity(MODEL, lambda x: MODEL(np.round(63 * x) / 63), X).verdict == "fail"


@pytest.mark.parametrize("factor", [1, 2])
def test_a_clear_case_asks_the_deployed_system_once_a_row(factor):
    asked = []
    jrb.check_fidelity(MODEL, lambda x: asked.append(len(x)) or factor * MODEL(x), X)
    assert sum(asked) == len(X)


PIXELS = np.round(X * 255).astype(np.float32) / 255


def top_two(z):
    return np.where(z >= np.sort(z)[:, [-2]], z, np.nan)


def softmax(z):
    return np.asarray(jax.nn.softmax(z))


INTERFACES = {
    "bytes": (lambda f, x: f(x / np.float32(255)), {"output": "logits", "encoding": "uint8"}),
    "rounded logits": (lambda f, x: (f(x) + 3).round(2), {"output": "logits", "decimals": 2}),
    "rounded": (lambda f, x: softmax(f(x)).round(2), {"output": "probabilities", "decimals": 2}),
    "top logits": (lambda f, x: top_two(f(x)), {"output": "logits", "top_k": 2}),
    "top": (lambda f, x: top_two(softmax(f(x))), {"output": "probabilities", "top_k": 2}),
    "labels": (lambda f, x: f(x).argmax(1).astype(float), {"output": "labels"}),
}


def through(oracle, x=PIXELS):
    return oracle_fidelity(MODEL, oracle, x, jrb.Linf(0.1))


@pytest.mark.parametrize("name", INTERFACES)
def test_an_oracle_is_read_through_its_interface(name):
    answer, interface = INTERFACES[name]
    same = jrb.Oracle(lambda x: answer(lambda x: np.asarray(MODEL(x)), x), **interface)
    other = jrb.Oracle(lambda x: answer(lambda x: np.asarray(MODEL(x))[:, ::-1], x), **interface)
    assert (through(same).verdict, through(other).verdict) == ("pass", "fail")
    assert through(same, X).verdict == through(jrb.Oracle(MODEL, **interface)).verdict == "pass"


def test_rounding_excuses_only_itself():
    scaled = jrb.Oracle(lambda x: np.round(1.1 * MODEL(x), 2), output="logits", decimals=2)
    assert through(scaled).verdict == "fail"


@pytest.mark.parametrize("output", ["logits", "labels"])
def test_a_refusal_is_neither_a_difference_nor_a_pass(output):
    def refusing(x):
        answers = np.array(MODEL(x) if output == "logits" else MODEL(x).argmax(1), float)
        answers[:3] = np.nan
        return answers

    check = through(jrb.Oracle(refusing, output=output))
    assert (check.verdict, check.withholds) == ("inconclusive", False)
    assert "refused 3 of 64" in check.finding


def test_evaluate_sends_an_oracle_bytes():
    sent = []
    oracle = jrb.Oracle(
        lambda x: sent.append(x.dtype) or MODEL(x / np.float32(255)),
        output="logits",
        encoding="uint8",
    )
    options = {"key": KEY, "attacks": jrb.FGSM(), "checks": False, "adapt": False}
    report = jrb.evaluate(MODEL, jrb.Linf(0.1), PIXELS, Y, deployed=oracle, **options)
    assert (report.checks["fidelity"].verdict, sent) == ("pass", [np.uint8])
    with pytest.raises(jrb.InputError, match="bounds="):
        jrb.evaluate(MODEL, jrb.Linf(0.1, None), PIXELS, Y, deployed=oracle, **options)
