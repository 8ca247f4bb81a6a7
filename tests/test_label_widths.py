"""One-hot labels whose encoder never saw one of the model's classes."""

import jax
import numpy as np
import pandas as pd
import pytest

import jaxrobust as jrb
from tests.models import KEY

CLASSES = 10
Y = np.array([0, 1, 2, 4, 5, 6, 7, 8, 9])
X = np.eye(CLASSES, dtype=np.float32)[Y]
NARROW = np.eye(len(Y))
MODEL = jrb.from_function(lambda x: 2 * x)
THREAT = jrb.Linf(0.1)


def audit(y, goal=None):
    return jrb.audit(MODEL, THREAT, X, y, X, goal=goal)


@pytest.mark.parametrize(
    "call",
    [
        audit,
        lambda y: audit(pd.DataFrame(y.astype(bool))),
        lambda y: audit(0.9 * y + 0.1 / y.shape[1]),
        lambda y: audit(y, jrb.TopK(2)),
        lambda y: audit(y, jrb.Targeted(3)),
        lambda y: audit(Y, jrb.Targeted(y[::-1])),
        lambda y: jrb.evaluate(MODEL, THREAT, [(X, y)], key=KEY),
        lambda y: jrb.check_gradient(MODEL, X, y, key=KEY),
        lambda y: jax.jit(lambda y: jrb.run(jrb.FGSM(), MODEL, THREAT, X, y, key=KEY))(y),
        lambda y: jrb.evaluate_queries(
            jrb.Oracle(lambda x: 2 * x, output="logits"), THREAT, X, y, key=KEY, budget=5
        ),
    ],
    ids=["y", "frame", "soft", "top", "targeted", "targets", "batches", "check", "jit", "queries"],
)
def test_too_few_columns_are_refused_with_both_widths(call):
    with pytest.raises(jrb.InputError, match="has 9 columns, but the model has 10 classes"):
        call(NARROW)


def test_too_many_columns_are_refused_and_the_advice_works():
    with pytest.raises(jrb.InputError, match=r"11 columns.*np\.eye\(10\)\[labels\]"):
        audit(np.eye(11)[Y])
    for y in (np.eye(10)[Y], Y):
        assert audit(y).examples.clean_correct.all()
