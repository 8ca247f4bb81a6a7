"""APGD's own rules, and the scheduler behind the presets."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrobust as jrb
from jaxrobust.attacks import Probe
from jaxrobust.core.problem import read_problem
from jaxrobust.stages.cohorts import COHORT
from jaxrobust.stages.round import guided
from tests.models import KEY, affine, boundary_distance, cnn, linear, splitting_eps

pytestmark = pytest.mark.integration


def test_apgd_halves_its_step_at_the_papers_checkpoints_unless_the_loss_keeps_rising():
    attack, threat, origin = jrb.APGD(100), jrb.Linf(0.1), jnp.full(3, 0.5)

    @jax.jit
    def sizes(losses):
        def step(state, at):
            state = attack.step(state, Probe(at, losses[at], origin, False), threat, origin)
            return state, state.size

        return jax.lax.scan(step, attack.init(threat, origin, KEY), jnp.arange(100))[1]

    halvings = np.flatnonzero(np.diff(sizes(jnp.zeros(100)))) + 1
    assert halvings.tolist() == [22, 41, 57, 70, 80, 87, 93, 99]
    assert (sizes(jnp.arange(100.0)) == 2).all()


@pytest.mark.parametrize("norm", ["Linf", "L2", "L1"])
def test_every_target_together_finds_the_nearest_boundary(norm):
    model, x, y = linear(classes=6)
    distance = boundary_distance(model, x, y, norm)
    threat = getattr(jrb, norm)(splitting_eps(distance), bounds=None)
    result = jrb.run(jrb.APGD(targets=9), model, threat, x, y, key=KEY)
    np.testing.assert_array_equal(result.success, distance < threat.eps)
    assert (result.points[~result.success] == 5 * 101).all()
    assert result.distance.max() <= threat.eps * (1 + 1e-5)


def test_apgds_targets_work_with_two_classes_and_refuse_a_targeted_goal():
    model, x, y = linear()
    assert jrb.run(jrb.APGD(targets=9), model, jrb.Linf(0.3), x, y, key=KEY).success.all()
    with pytest.raises(jrb.InputError, match="targets=0"):
        jrb.run(jrb.APGD(targets=9), model, jrb.Linf(0.3), x, y, key=KEY, goal=jrb.Targeted(1 - y))


@pytest.mark.parametrize("norm", ["L2", "L1"])
@pytest.mark.slow
def test_the_standard_preset_is_exact_on_a_linear_model_in_other_norms(norm):
    model, x, y = linear(classes=6)
    distance = boundary_distance(model, x, y, norm)
    threat = getattr(jrb, norm)(splitting_eps(distance))
    report = jrb.evaluate(model, threat, x, y, key=KEY)
    assert report.robust_accuracy == np.mean(distance > threat.eps)


def test_a_thousand_classes_are_not_all_tried_and_every_survivor_gets_the_stated_effort():
    model, x, y = linear(classes=1000, shape=(48,))
    report = jrb.evaluate(model, jrb.Linf(0.003), x, y, key=KEY, checks=False)
    survivors = report.examples.points[~report.examples.success]
    assert "at least 29 gradient steps" in report.threat_model.budget
    assert survivors.min() >= 29
    assert report.cost.backwards < 600 * len(x)
    assert survivors.max() > 2 * survivors.min()


@pytest.mark.slow
def test_a_cohort_has_the_same_outcome_beside_another_and_in_any_order():
    model, x, y = cnn()
    ids = np.concatenate([np.arange(16), COHORT + np.arange(16)])

    def outcome(rows):
        options = {"key": KEY, "row_ids": ids[rows], "checks": False, "tile": 2}
        return jrb.evaluate(model, jrb.Linf(0.01), x[rows], y[rows], **options).examples

    whole, part = outcome(np.arange(32)), outcome(np.arange(16)[::-1])
    np.testing.assert_array_equal(part.success[::-1], whole.success[:16])
    np.testing.assert_array_equal(part.points[::-1], whole.points[:16])


def test_the_black_box_stage_goes_on_where_gradients_give_nothing():
    model, x, y = linear(rows=72, shape=(48,))
    blind = jrb.from_function(lambda w, x: affine(w, jax.lax.stop_gradient(x)), model.weights)
    report = jrb.evaluate(blind, jrb.Linf(0.03), x, y, key=KEY, checks=False, adapt=False)
    last = report.attacks[-1]
    assert (last.name, last.attack) == ("black box", "Square")
    assert last.new_flips > 0.1 * len(x)


@pytest.mark.parametrize(
    ("threat", "factor"),
    [
        (jrb.Linf(2 / 255), 1),
        (jrb.Linf(np.inf), 1),
        (jrb.Linf(1 / 1280), 0.1),
        (jrb.Linf(255 / 1280, bounds=(0, 255)), 0.1),
        (jrb.Linf([1 / 1280, 1 / 256, 0, 1], bounds=(0, [1, 1, 1, 0])), 0.5),
        (jrb.Linf(1 / 1280, bounds=None), 1),
        (jrb.L2(2 / 1280), 0.1),
        (jrb.L1(1 / 1280), 1),
    ],
)
def test_a_round_smooths_less_at_a_small_radius(threat, factor):
    model = jrb.from_function(lambda x: jax.nn.relu(x[:, :2]))

    def smoothing(threat):
        problem = read_problem(model, threat, np.zeros((2, 4), np.float32), [0, 1], key=KEY)
        return guided(jrb.PGD(smoothing=0.2), replace(problem, smooth=True)).smoothing

    assert smoothing(threat) == pytest.approx(0.2 * factor)
    assert jax.jit(smoothing)(threat) == pytest.approx(0.2 * factor)
