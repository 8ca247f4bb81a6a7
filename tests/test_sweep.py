import itertools

import jax
import matplotlib.figure
import numpy as np
import pytest

import jaxrobust as jrb
from tests.models import KEY, affine, boundary_distance, linear, linear_params

MODEL, X, Y = linear(rows=256)
DISTANCE = boundary_distance(MODEL, X, Y, "Linf")
ATTACK = jrb.PGD(start="clean", decay=0)
GRID = {"eps": (0.02, 0.04, 0.3), "steps": (1, 2), "step_size": (0.25, 0.4)}


@pytest.mark.parametrize("chunk", [None, 5])
def test_each_setting_flips_what_its_steps_can_reach_and_the_worst_case_is_their_union(chunk):
    report = jrb.sweep(ATTACK, GRID, MODEL, jrb.Linf(0.04), X, Y, key=KEY, chunk=chunk)
    reach = np.prod(list(itertools.product(*GRID.values())), axis=1)
    np.testing.assert_array_equal(report.flipped, reach[:, None] > DISTANCE)
    np.testing.assert_array_equal(report.examples.success, DISTANCE < 0.032)
    np.testing.assert_array_equal(report.worst_case(eps=0.02), DISTANCE < 0.016)
    assert report.best_settings == {"steps": 2, "step_size": 0.4}
    assert len(report.table().splitlines()) == 2 + 12
    cells = report.plot(matplotlib.figure.Figure().subplots()).images[0].get_array()
    assert cells.tolist() == [[np.sum(0.4 * e * n > DISTANCE) for e in GRID["eps"]] for n in (1, 2)]
    assert not report.reportable


def test_numbers_and_starts_share_one_compiled_program():
    traces = []

    def apply(params, x):
        traces.append(isinstance(x, jax.core.Tracer))
        return affine(params, x)

    def sweep(grid):
        before = len(traces)
        jrb.sweep(
            ATTACK, grid, jrb.from_function(apply, linear_params()), jrb.Linf(0.1), X, Y, key=KEY
        )
        return len(traces) - before

    sweep({"steps": [1]})
    assert sweep(GRID | {"restarts": [1, 2], "start": ["clean", "boundary"]}) == sweep(
        {"steps": [1]}
    )


def test_tune_finds_the_grids_best_for_a_fraction_of_its_passes():
    grid = {"steps": (2, 4, 8, 16), "step_size": np.linspace(0.004, 0.06, 16)}
    full = jrb.sweep(ATTACK, grid, MODEL, jrb.Linf(0.02), X, Y, key=KEY)
    tuned = jrb.tune(MODEL, jrb.Linf(0.02), X, Y, key=KEY, attack=ATTACK, grid=grid)
    assert tuned.best_settings == {"steps": 16, "step_size": 0.06}
    np.testing.assert_array_equal(tuned.examples.success, full.examples.success)
    assert tuned.tried.any(1).all()
    assert tuned.cost.passes < 0.25 * full.cost.passes


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({}, "must map"),
        ({"stepsize": [1]}, "no setting 'stepsize'"),
        ({"steps": 10}, "list of one or more"),
        ({"steps": [1.5]}, "whole number"),
        ({"loss": ["dlr"]}, "3 classes"),
        ({"eps": [-1]}, "eps"),
    ],
)
def test_a_bad_grid_is_refused_before_any_search(grid, message):
    with pytest.raises(jrb.InputError, match=message):
        jrb.sweep(ATTACK, grid, MODEL, jrb.Linf(0.1), X, Y, key=KEY)
