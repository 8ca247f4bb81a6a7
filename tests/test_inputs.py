"""An ordinary input in another form gives the same result, and a bad one a clear refusal."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxrobust as jrb
from tests.models import KEY, affine, linear, linear_params

MODEL, X, Y = linear(classes=2)
IMAGES = np.round(X.reshape(-1, 3, 4) * 255)


def attack(entry=None, **changes):
    arguments = {"model": MODEL, "threat": jrb.Linf(0.05), "x": X, "y": Y, "key": KEY} | changes
    if entry is jrb.evaluate:
        return jrb.evaluate(attacks=arguments.pop("attack", None), **arguments)
    return jrb.run(**({"attack": jrb.PGD()} | arguments))


def wrapped(after):
    return jrb.from_function(lambda w, x: after(affine(w, x)), linear_params())


@pytest.mark.parametrize(
    "form",
    [
        {"y": np.eye(2)[Y]},
        {"y": Y[:, None]},
        {"y": Y.astype(float)},
        {"y": Y.tolist()},
        {"y": Y.astype(bool)},
        {"y": jnp.asarray(Y, jnp.uint8)},
        {"x": X.astype(np.float64)},
        {"x": X.tolist()},
        {"x": pd.DataFrame(X).convert_dtypes(), "y": pd.Series(Y, dtype="Int64")},
        {"y": pd.Series(Y, dtype="category")},
        {"x": jnp.asarray(X)},
        {"x": np.asfortranarray(X)},
        {"key": jax.random.PRNGKey(0)},
        {"threat": jrb.Linf(np.float64(0.05), bounds=np.array([0.0, 1.0]))},
    ],
)
def test_other_forms_give_the_same_result(form):
    np.testing.assert_array_equal(attack(**form).x_adv, attack().x_adv)


def test_a_frame_with_a_boolean_column_is_attacked_as_its_numbers():
    x = np.c_[X[:, :-1], X[:, -1] > 0.5]
    frame = pd.DataFrame(x).astype({x.shape[1] - 1: bool})
    np.testing.assert_array_equal(attack(x=frame).x_adv, attack(x=x).x_adv)


@pytest.mark.integration
def test_numpy_inputs_are_never_changed():
    x, y = X.copy(), Y.copy()
    x.flags.writeable = y.flags.writeable = False
    assert attack(x=x, y=y).success.any()
    assert attack(jrb.evaluate, x=x, y=y).counts.n_flipped


REFUSALS = {
    "standardised": ({"x": (X - 0.5) * 10}, r"runs from -1\.9.*standardised"),
    "bytes": ({"x": IMAGES.astype(np.uint8)}, "0-255"),
    "byte floats": ({"x": IMAGES}, "0-255"),
    "byte bounds": ({"x": IMAGES, "threat": jrb.Linf(8 / 255, (0, 255))}, "0-255"),
    "unit images": ({"x": IMAGES / 255, "threat": jrb.Linf(8, (0, 255))}, "0-255"),
    "missing value": ({"x": np.where(X[4, 2] == X, np.nan, X)}, "first in row 4"),
    "missing in a frame": ({"x": pd.DataFrame(X).assign(age=pd.NA)}, "column 'age'"),
    "text in a frame": ({"x": pd.DataFrame(X).assign(town="Ely")}, "Column 'town'"),
    "tuple of inputs": ({"x": (X, X > 0.5)}, "context="),
    "dict of inputs": ({"x": {"tokens": X, "mask": X > 0.5}}, "context="),
    "ragged rows": ({"x": [row[: 5 + i % 2] for i, row in enumerate(X)]}, "Pad every row"),
    "no batch axis": ({"x": X[0]}, r"x\[None\]"),
    "no rows": ({"x": X[:0]}, "at least one row"),
    "off the grid": ({"threat": jrb.Linf(0.1, levels=256)}, "grid"),
    "mask shape": ({"threat": jrb.Linf(0.1, mask=[True, False])}, r"mask has shape \(2,\)"),
    "bare eps": ({"threat": 0.1}, "threat must be"),
    "too few labels": ({"y": Y[:5]}, "32 rows"),
    "labels from 1": ({"y": Y + 1}, "2 classes"),
    "signed labels": ({"y": 2 * Y - 1}, "count from 0"),
    "fractional labels": ({"y": Y + 0.5}, "whole class numbers"),
    "soft labels": ({"y": np.full((32, 2), 0.7)}, "sum to 1"),
    "named labels": ({"y": ["cat"] * 32}, "must hold numbers"),
    "target is label": ({"goal": jrb.Targeted(Y)}, "equals the label"),
    "target out of range": ({"goal": jrb.Targeted(7)}, "targets holds class 7"),
    "seed": ({"key": 0.5}, r"jax\.random\.key"),
    "bare function": ({"model": affine}, "from_function"),
    "attack class": ({"attack": jrb.PGD}, r"PGD\(\)"),
    "DLR on 2 classes": ({"attack": jrb.PGD(loss=jrb.dlr)}, "needs 3 classes"),
    "mean loss": ({"attack": jrb.PGD(loss=lambda z, y: z.mean())}, "one value a row"),
    "one score": ({"model": wrapped(lambda z: z[:, 0])}, "binary_logit"),
    "one column": ({"model": wrapped(lambda z: z[:, :1])}, "binary_logit"),
    "labels out": ({"model": wrapped(lambda z: z.argmax(1))}, "looks like labels"),
    "tuple out": ({"model": wrapped(lambda z: (z, z))}, "returned a tuple"),
    "training mode": ({"model": wrapped(lambda z: z - z.mean(0))}, "BatchNorm"),
    "random, in training mode": (
        {"model": jrb.from_function(lambda x, key: x[:, :2] - x.mean(), stochastic=True)},
        "BatchNorm",
    ),
    "devices": ({"devices": 99}, "devices must be"),
    "row ids": ({"row_ids": [1, 2]}, "row_ids"),
}


@pytest.mark.parametrize("entry", [jrb.run, jrb.evaluate])
@pytest.mark.parametrize("name", REFUSALS)
def test_bad_input_is_refused_with_its_cause(name, entry):
    changes, message = REFUSALS[name]
    with pytest.raises(jrb.InputError, match=message):
        attack(entry, **changes)


def test_a_softmax_is_named_and_works_once_declared():
    with pytest.raises(jrb.InputError, match="softmax"):
        attack(jrb.evaluate, model=wrapped(jax.nn.softmax))
    with pytest.warns(UserWarning, match="softmax"):
        attack(model=wrapped(jax.nn.softmax))
    declared = jrb.from_function(lambda x: jax.nn.softmax(MODEL(x)), output="probabilities")
    np.testing.assert_array_equal(attack(model=declared).success, attack().success)


def test_asking_for_cpu_devices_too_late_is_refused():
    assert jrb.use_cpu_cores(2) == 2
    with pytest.raises(jrb.InputError, match="already started"):
        jrb.use_cpu_cores(3)
