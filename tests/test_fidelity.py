import jax
import numpy as np
import pytest

import jaxrobust as jrb
from tests.models import KEY, cnn, convnet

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
    with pytest.raises(AssertionError, match="label differs on 8"):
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
