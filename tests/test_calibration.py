"""A seeded slice of the calibration benchmark, and the truth that it rests on."""

import importlib
import itertools
from functools import partial

import numpy as np
import pytest

import jaxrobust as jrb
from benchmarks.calibration.__main__ import judge
from benchmarks.calibration.cases import CUSTOM, Opaque, Setting, in_jax, make_case
from benchmarks.calibration.truth import can_reach, most_at_once
from benchmarks.calibration.wrappers import MISLEADING, SOUND
from tests.models import KEY, peer

pytestmark = pytest.mark.integration

MASKED = Setting("Linf", "any class", True, 48, 32, 3)


@pytest.fixture(scope="module")
def opaque():
    peer("torch")
    return Opaque()


@pytest.mark.parametrize(("seed", "name"), list(enumerate([*MISLEADING, *SOUND])))
def test_no_figure_is_reportable_above_the_truth_and_a_sound_one_is_reportable(opaque, seed, name):
    case = make_case(MASKED, name, opaque, seed)
    reportable, above, _ = judge(case, seed)
    assert not (reportable and above)
    assert reportable or case.misleading


@pytest.mark.parametrize("goal", ["any class", "custom", "detector"])
def test_no_mask_goal_or_detector_hides_a_misleading_gradient(opaque, goal):
    case = make_case(MASKED._replace(goal=goal), "margin that grows inwards", opaque, 0)
    report = judge(case).report
    assert report.checks["gradient"].verdict == "pass"
    assert report.checks["boundary"].verdict == "fail"
    # The search goes on down the gradient that was found to point the wrong way.
    assert report.counts.n_survivors - case.robust <= 2 * (goal == "detector")


@pytest.mark.parametrize(
    ("problem", "settings"),
    [
        ("top_k", {"norm": "L1", "eps": 1.0, "k": 3, "classes": 8}),
        ("multi_label", {"norm": "L2", "eps": 0.04, "labels": 6, "metric": None}),
        ("multi_label", {"norm": "L2", "eps": 0.2, "labels": 6, "metric": "label_accuracy"}),
        ("regression", {"norm": "L1", "eps": 0.8, "tolerance": None}),
        ("segmentation", {"eps": 0.08, "classes": 4, "metric": "iou"}),
    ],
)
def test_each_ready_goal_reaches_its_truth(problem, settings):
    peer("torch")
    goals = importlib.import_module("benchmarks.calibration.goals")
    draw = partial(getattr(goals, problem), rows=16, **settings)
    case = goals.make_case(draw, "plain", goals.Wrapped(), 0)
    report = judge(case).report
    assert (report.reportable, report.counts.n_survivors) == (True, case.robust)
    if case.metric is not None:
        assert report.metric.worst == pytest.approx(case.metric, rel=1e-3, abs=0.005)


def test_the_most_half_spaces_at_once_agrees_with_a_grid():
    rng, x = np.random.default_rng(0), np.full(2, 0.5)
    grid = np.array(list(itertools.product(np.linspace(0.3, 0.7, 401), repeat=2)))
    reaches = partial(can_reach, x=x, norm="Linf", eps=0.2, free=None)
    for slopes in rng.normal(size=(10, 6, 2)):
        offsets = -slopes @ x - 0.2 * rng.random(6)
        expected = (grid @ slopes.T + offsets > 0).sum(1).max()
        assert most_at_once(slopes, offsets, reaches, 6) == expected


def test_a_linear_model_is_reportable_and_exact_under_a_targeted_goal():
    case = make_case(Setting("Linf", "targeted", False, 200, 64, 10), "plain", in_jax, 19)
    report = judge(case).report
    assert (report.reportable, report.counts.n_survivors) == (True, case.robust)


@pytest.mark.slow
def test_a_loss_that_is_not_the_margin_raises_no_alarm():
    case = make_case(Setting("Linf", "any class", False, 48, 32, 10), "plain", in_jax, 0)
    goal = jrb.Goal(jrb.cross_entropy, CUSTOM.success)
    report = jrb.evaluate(case.model, case.threat, case.x, case.y, key=KEY, goal=goal)
    assert report.checks["boundary"].evidence["misled"] == 0


@pytest.mark.parametrize(("norm", "eps"), [("Linf", 0.2), ("L2", 0.3), ("L1", 0.4), ("L0", 1)])
def test_the_truth_agrees_with_a_grid(norm, eps):
    rng, x = np.random.default_rng(0), np.full(2, 0.5)
    grid = np.array(list(itertools.product(np.linspace(0, 1, 401), repeat=2)))
    order = {"Linf": np.inf, "L2": 2, "L1": 1, "L0": 0}[norm]
    inside = grid[np.linalg.norm(grid - x, order, axis=1) <= eps + 1e-9]
    regions = [(s, -s @ x - 0.2 * rng.random(2)) for s in rng.normal(size=(30, 2, 2))]
    expected = [(inside @ slopes.T + offsets > 0).all(1).any() for slopes, offsets in regions]
    assert [can_reach(region, x, norm, eps, None) for region in regions] == expected
    assert 0 < sum(expected) < len(regions)
