import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxrobust as jrb
from jaxrobust.threats.inputs import is_valid_input, read_inputs
from tests.tables import GROUPS, RADII, assert_valid, reachable, threat_of, valid_rows

X = valid_rows(200)
DIRECTIONS = np.random.default_rng(1).normal(size=X.shape).astype(np.float32)


@jax.jit
def best_rows(threat, gradients, x):
    rows = jax.vmap(threat.best_row)(gradients, x)
    return rows, jax.vmap(threat.contains)(rows, x)


@jax.jit
def rounded(threat, points, x):
    rows = jax.vmap(threat.realise)(jax.vmap(threat.project)(points, x), x)
    return rows, jax.vmap(threat.contains)(rows, x)


@pytest.mark.parametrize("kind", RADII)
def test_the_best_row_for_a_gradient_is_that_of_brute_force(kind):
    for scale in (0.5, 1, 2):
        threat = threat_of(kind, scale * RADII[kind])
        rows, inside = best_rows(threat, DIRECTIONS, X)
        assert_valid(rows, X)
        assert inside.all()
        truth = [(reachable(threat, x) @ g).max() for x, g in zip(X, DIRECTIONS, strict=True)]
        np.testing.assert_allclose(np.sum(rows * DIRECTIONS, 1), truth, atol=1e-4)


@pytest.mark.parametrize("levels", [None, 5])
@pytest.mark.parametrize(
    ("kind", "eps", "best"),
    [
        (jrb.Linf, 0.25, [0.75, 0.25]),
        (jrb.L2, 0.25 * 2**0.5, [0.75, 0.25]),
        (jrb.L1, 0.75, [1, 0.25]),
        (jrb.L0, 1, [1, 0.5]),
    ],
)
def test_a_threat_that_is_no_table_has_a_best_row_too(kind, eps, best, levels):
    threat, x = kind(eps, levels=levels), np.float32([[0.5, 0.5]])
    rows, inside = best_rows(threat, np.float32([[1, -0.999]]), x)
    assert inside.all()
    np.testing.assert_allclose(rows, [best], atol=1e-3)


@pytest.mark.parametrize("kind", [jrb.L1, jrb.L2])
def test_a_knapsack_of_unequal_steps_is_solved(kind):
    rng = np.random.default_rng(2)
    upper, gradients = rng.uniform(0.3, 1.5, 14), rng.uniform(0.5, 1, (100, 14)).astype(np.float32)
    threat = kind(3.0 ** (1 / kind.order), bounds=(0, upper), levels=[2] * 14)
    subsets = np.array(list(itertools.product([0, 1], repeat=14))) * upper
    subsets = subsets[np.linalg.norm(subsets, kind.order, axis=1) <= threat.eps]
    rows, _ = best_rows(threat, gradients, 0 * gradients)
    np.testing.assert_allclose(np.sum(rows * gradients, 1), (subsets @ gradients.T).max(0), 1e-5)


@pytest.mark.parametrize("kind", RADII)
def test_rounding_gives_a_valid_row_of_the_threat_and_leaves_one_alone(kind):
    threat = threat_of(kind)
    rows, inside = rounded(threat, X + 2 * DIRECTIONS, X)
    assert_valid(rows, X)
    assert inside.all()
    assert all(
        np.abs(reachable(threat, x)[:, :10] - row[:10]).max(1).min() < 1e-6
        for x, row in zip(X, np.asarray(rows), strict=True)
    )
    assert (rows[:, :7] != X[:, :7]).any()
    np.testing.assert_allclose(rounded(threat, rows, X)[0], rows, atol=1e-5)


def test_rounding_spends_a_budget_that_was_spread_too_thin_for_any_column():
    rows, _ = rounded(jrb.L2(np.sqrt(2), levels=[2] * 16), np.ones((1, 16)), np.zeros((1, 16)))
    assert rows.sum() == 2


def test_large_integers_stay_whole():
    threat = jrb.Linf(3, bounds=([0, 17], [999_999, 58]), levels=[1_000_000, 42])
    x = np.float32([[876_543, 31]])
    rows, inside = jax.jit(lambda x: rounded(threat, x + 2.71, x))(x)
    assert inside.all()
    np.testing.assert_array_equal(rows, x + 3)


@pytest.mark.parametrize(
    ("kind", "size"), [(jrb.Linf, 1), (jrb.L2, 2**0.5), (jrb.L1, 2), (jrb.L0, 1)]
)
def test_what_a_change_of_category_counts_for(kind, size):
    old, new = np.eye(3, dtype=np.float32)[:2, None]
    threat = kind(size, bounds=None, one_hot=[[0, 1, 2]])
    np.testing.assert_array_equal(best_rows(threat, new, read_inputs(old, threat))[0], new)
    np.testing.assert_array_equal(best_rows(threat.with_eps(0.99 * size), new, old)[0], old)
    with pytest.warns(UserWarning, match="feature 0, feature 1, feature 2 can never change"):
        read_inputs(old, threat.with_eps(0.99 * size))
    read_inputs(old, kind(0.5, mask=[0, 0, 0], one_hot=[[0, 1, 2]]))


def test_a_frozen_category_is_neither_entered_nor_left():
    threat = jrb.Linf(1, mask=[True, True, False], one_hot=[[0, 1, 2]])
    x = np.eye(3, dtype=np.float32)[[0, 2]]
    rows, _ = best_rows(threat, np.float32([[0, 1, 2], [2, 1, 0]]), x)
    np.testing.assert_array_equal(rows, np.eye(3)[[1, 2]])


def test_an_invalid_row_is_not_in_the_threat():
    threat = jrb.Linf(1, bounds=(0, [1, 1, 1, 5]), levels=[0, 0, 0, 6], one_hot=[[0, 1, 2]])
    points = jnp.array(
        [
            [0, 1, 0, 3],
            [0.86, 0.91, 0, 2],
            [0.5, 0.5, 0, 2],
            [1, 1, 0, 2],
            [0, 0, 0, 2],
            [1, 0, 0, 2.71],
        ]
    )
    origin = jnp.array([1.0, 0, 0, 2])
    verdicts = jax.jit(jax.vmap(lambda p: (threat.contains(p, origin), is_valid_input(threat, p))))
    np.testing.assert_array_equal(verdicts(points), [[True] + [False] * 5] * 2)


@pytest.fixture
def frame():
    columns = {
        "owner": [True, False],
        "age": [31, 40],
        "children": pd.array([0, 2], "Int64"),
        "smokes": pd.array([False, True], "boolean"),
        "income": pd.array([0.5, 1.25], "Float64"),
    }
    return pd.DataFrame(columns)


def test_a_frame_with_boolean_integer_and_nullable_columns_is_read(frame):
    threat = jrb.L0(1, bounds=(frame.min(), frame.max()), levels=[2, 10, 3, 2, 0])
    x = read_inputs(frame, threat)
    assert x.dtype == np.float32
    np.testing.assert_array_equal(x, [[1, 31, 0, 0, 0.5], [0, 40, 2, 1, 1.25]])
    np.testing.assert_array_equal(read_inputs(frame[["owner", "age"]]), x[:, :2])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"children": pd.array([0, None], "Int64")}, "row 1, column 'children'"),
        ({"smokes": pd.array([None, True], "boolean")}, "row 0, column 'smokes'"),
        ({"smokes": [None, True]}, "row 0, column 'smokes'"),
        ({"age": ["young", "old"]}, "Column 'age' of x must hold numbers.*'young'"),
        ({"age": pd.Categorical([31, 40])}, "Column 'age' .* category.*get_dummies"),
        ({"age": pd.to_datetime(["2020", "2021"])}, "Column 'age' of x must hold numbers"),
        ({"age": [31, 41]}, "Column 'age' runs from 31 to 41"),
        ({"age": [31, 32.5]}, "Row 1 of x has 32.5 in column 'age'.* 41 levels"),
        ({"smokes": [True, True]}, r"Row 0 .* group \['owner', 'smokes'\]"),
    ],
)
def test_errors_name_the_column(frame, change, message):
    threat = jrb.L0(1, bounds=(0, 40), levels=[0, 41, 41, 0, 0], one_hot=[[0, 3]])
    with pytest.raises(jrb.InputError, match=message):
        read_inputs(frame.assign(**change), threat)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ((X, np.ones(200)), "context="),
        ((X, X > 0), "context="),
        ({"ids": X, "mask": X}, "context="),
        ([np.zeros((3, 2)), np.zeros((5, 2))], r"row 1 has \(5, 2\). Pad .*PerRow"),
        ([[0.0, 1.0], [0.0]], "Pad every row"),
        (pd.Series([np.zeros(3), np.zeros(5)]), "Pad every row"),
    ],
)
def test_several_inputs_are_told_of_context_and_ragged_rows_of_padding(x, message):
    with pytest.raises(jrb.InputError, match=message):
        read_inputs(x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"levels": [2, 2]}, r"levels has shape \(2,\)"),
        ({"levels": [2.5] * 12}, "levels must give"),
        ({"levels": [-1] * 12}, "levels must give"),
        ({"levels": [1] * 12}, "levels is 1 for feature 0"),
        ({"levels": [2] * 12, "bounds": None}, "finite bounds"),
        ({"one_hot": [0, 1, 2]}, "list of groups"),
        ({"one_hot": [["a", "b"]]}, "get_indexer"),
        ({"one_hot": [[0, -1]]}, "list of groups"),
        ({"one_hot": [*GROUPS, [6, 7]]}, "feature 6 more than once"),
        ({"one_hot": [[0, 12]]}, "feature 12, but an example has only 12"),
    ],
)
def test_a_bad_layout_is_refused_by_name(options, message):
    with pytest.raises(jrb.InputError, match=message):
        read_inputs(X, jrb.L0(1, **options))


@pytest.mark.parametrize("name", ["eps", "mask", "levels"])
def test_a_series_in_another_order_than_the_columns_is_refused(name):
    x, series = pd.DataFrame({"a": [0.0, 1], "b": [1.0, 0]}), pd.Series({"b": 0, "a": 2})
    series = series > 0 if name == "mask" else series
    with pytest.raises(jrb.InputError, match=rf"{name} is a series in the order \['b', 'a'\]"):
        read_inputs(x, jrb.Linf(**{"eps": 1, name: series}))
    threat = jrb.Linf(**{"eps": 1, name: series[x.columns]})
    np.testing.assert_array_equal(read_inputs(x, threat), x)
