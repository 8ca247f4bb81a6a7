"""64-bit inputs: rounded where that is harmless, and refused where it changes their sense."""

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn import datasets

import jaxrobust as jrb
from jaxrobust.host.batches import read_data
from jaxrobust.models.context import read_context
from jaxrobust.threats.inputs import read_inputs
from tests.models import KEY

RNG = np.random.default_rng(0)
ROWS = 32
X = RNG.random((ROWS, 2), np.float32)
START = 1.7e9 + 3e7 * RNG.random(ROWS)
WAIT = 60 * RNG.random(ROWS)
TIMES = np.stack([START, START + WAIT], axis=1)
DAYS = TIMES / 86400
Y = X[:, 0] + WAIT / 60 > 1
THREAT = jrb.Linf(0.1, bounds=None)


def clean_correct(predict, context):
    model = jrb.from_numpy(predict, output="binary_logit")
    return jrb.audit(model, THREAT, X, Y, X, context=context).examples.clean_correct.sum()


def by_times(x, times):
    return x[:, 0] + (times[:, 1] - times[:, 0]) / 60 - 1


def test_unix_times_are_refused_and_their_differences_work():
    with pytest.raises(jrb.InputError, match=r"context holds 17.*take the differences first"):
        clean_correct(by_times, TIMES)
    assert clean_correct(by_times, TIMES - TIMES[:, :1]) == ROWS


def test_in_64_bit_mode_they_arrive_whole():
    jax.config.update("jax_enable_x64", True)
    try:
        assert clean_correct(by_times, TIMES) == ROWS
    finally:
        jax.config.update("jax_enable_x64", False)


@pytest.mark.parametrize(
    "values",
    [
        TIMES,
        np.rint(TIMES),
        DAYS,
        np.column_stack([DAYS[:, 0], X[:, 0], DAYS[:, 1]]),
        (47.6 + 1e-5 * WAIT)[:, None],
        1e300 * X.astype(float),
        1e-300 * X.astype(float),
    ],
    ids=["seconds", "whole", "days", "apart", "latitude", "huge", "tiny"],
)
@pytest.mark.parametrize(
    "read",
    [
        lambda values: read_context(values, ROWS),
        lambda values: read_context(pd.DataFrame(values), ROWS),
        lambda values: read_context(read_data([(X, Y, values)], None).context, ROWS),
        read_inputs,
        lambda values: read_data([(values, Y)], None),
        lambda values: jrb.Regression().aim(values, ROWS),
    ],
    ids=["context", "frame", "batched context", "x", "batched x", "y"],
)
def test_doubles_that_float32_would_change_are_refused(read, values):
    with pytest.raises(jrb.InputError, match="jax_enable_x64"):
        read(values)


def test_large_integers_are_refused_in_a_table_and_in_y():
    ids = 2**40 + np.arange(2 * ROWS).reshape(ROWS, 2)
    with pytest.raises(jrb.InputError, match="x holds"):
        read_inputs(pd.DataFrame(ids))
    with pytest.raises(jrb.InputError, match="y holds integers"):
        jrb.Segmentation(class_axis=1).aim(ids, ROWS)


@pytest.mark.parametrize(
    "values",
    [
        RNG.normal(size=(ROWS, 768)),
        255 * RNG.random((ROWS, 8, 8)),
        1e5 * RNG.random((ROWS, 3)),
        np.where(X > 0.5, -1e9, 0),
        np.where(X > 0.5, 100.1, 100.1 + 1e-13),
        np.exp(-200 * X.astype(float)),
        datasets.load_breast_cancer().data,
        datasets.load_wine().data,
        TIMES.astype(np.float32),
    ],
)
def test_ordinary_doubles_are_rounded(values):
    for found in read_inputs(values), read_context(values, len(values)):
        np.testing.assert_array_equal(found, values.astype(np.float32), strict=True)


def test_doubles_too_coarse_for_the_radius_are_refused_unless_frozen():
    x = np.column_stack([X[:, 0], 3e6 * X[:, 1].astype(float)])
    model = jrb.from_function(lambda x: x[:, 0] - 0.5, output="binary_logit")
    with pytest.raises(jrb.InputError, match=r"feature 1.*too coarse for a radius of 0\.1"):
        jrb.run(jrb.FGSM(), model, THREAT, x, Y, key=KEY)
    with pytest.raises(jrb.InputError, match="too coarse"):
        jrb.evaluate(model, THREAT, [(x[:4], Y[:4]), (x[4:], Y[4:])], key=KEY)
    assert read_inputs(x, jrb.Linf(0.1, bounds=None, mask=[1, 0])).dtype == np.float32
    assert read_inputs(x.astype(np.float32), THREAT).dtype == np.float32
