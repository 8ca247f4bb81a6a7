"""One contract for every attack, and then what is particular to each."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrobust as jrb
from tests.models import KEY, boundary_distance, cnn, linear, splitting_eps

ORDERS = {"Linf": np.inf, "L2": 2}
GRADIENT_ATTACKS = {
    "FGSM": jrb.FGSM(),
    "PGD": jrb.PGD(),
    "PGD from the boundary": jrb.PGD(start="boundary", restarts=2),
    "PGD, smoothed, with momentum": jrb.PGD(momentum=0.5, smoothing=0.1),
    "APGD": jrb.APGD(),
    "MIM": jrb.MIM(),
    "PGD with constant steps": jrb.PGD(60, step_size=0.25, start="clean"),
}


@pytest.mark.parametrize("norm", ORDERS)
@pytest.mark.parametrize("name", GRADIENT_ATTACKS)
def test_exactly_the_rows_within_eps_of_a_linear_boundary_fall(name, norm):
    model, x, y = linear()
    distance = boundary_distance(model, x, y, norm)
    eps = splitting_eps(distance)
    threat = getattr(jrb, norm)(eps, bounds=None)
    result = jrb.run(GRADIENT_ATTACKS[name], model, threat, x, y, key=KEY)
    np.testing.assert_array_equal(result.success, distance < eps)
    # A survivor's point is the optimum, which has closed the distance by eps.
    left = boundary_distance(model, np.asarray(result.x_adv), y, norm)
    np.testing.assert_allclose(
        left[distance > eps], distance[distance > eps] - eps, atol=2e-3 * eps
    )


@pytest.mark.parametrize("norm", ORDERS)
@pytest.mark.parametrize("name", GRADIENT_ATTACKS)
def test_every_output_is_feasible_and_scored_as_the_model_scores_it(name, norm):
    model, x, y = cnn()
    mask = np.arange(12)[:, None] > 2
    eps = {"Linf": 0.03, "L2": 0.4}[norm]
    result = jrb.run(
        GRADIENT_ATTACKS[name], model, getattr(jrb, norm)(eps, mask=mask), x, y, key=KEY
    )
    delta = np.asarray(result.x_adv) - x
    np.testing.assert_allclose(
        result.distance, np.linalg.norm(delta.reshape(len(x), -1), ORDERS[norm], axis=1), rtol=1e-5
    )
    assert result.distance.max() <= eps * (1 + 1e-5)
    assert 0 <= result.x_adv.min() <= result.x_adv.max() <= 1
    assert not delta[:, :, :3].any()
    np.testing.assert_array_equal(result.success, model(result.x_adv).argmax(1) != y)
    assert 0 < result.success.sum() < len(x)


@pytest.mark.parametrize("shape", [(29,), (2, 50, 1), (1, 1, 1), (3, 4, 5)])
@pytest.mark.slow
def test_inputs_of_any_rank(shape):
    model, x, y = linear(shape=shape, rows=8)
    distance = boundary_distance(model, x, y, "L2")
    eps = splitting_eps(distance)
    result = jrb.run(jrb.PGD(), model, jrb.L2(eps), x, y, key=KEY)
    np.testing.assert_array_equal(result.success, distance < eps)


def test_l2_steps_reach_the_optimum_when_the_box_blocks_the_steepest_feature():
    model = jrb.from_function(lambda x: x @ jnp.array([-10.0, 1, 1]) - 9, output="binary_logit")
    x = np.array([[0.1, 0.2, 0.2]], np.float32)
    result = jrb.run(jrb.PGD(), model, jrb.L2(0.3), x, [0], key=KEY)
    np.testing.assert_allclose(result.x_adv, [[0, 0.4, 0.4]], atol=5e-3)


def test_an_optax_optimiser_and_schedule_take_the_steps_that_optax_takes():
    model, x, y = linear()
    optimiser, schedule = optax.adam(0.1), optax.linear_schedule(1, 0.5, 5)
    attack = jrb.PGD(5, start="clean", optimiser=optimiser, schedule=schedule)
    result = jrb.run(attack, model, jrb.Linf(0.2), x, y, key=KEY, until="budget")
    point, state = x, optimiser.init(x)
    for step in range(5):
        gradient = jax.grad(lambda x: -jrb.cross_entropy(model(x), y).sum())(point)
        update, state = optimiser.update(gradient, state)
        point = point + 0.2 * schedule(step) * update
    np.testing.assert_allclose(result.x_adv, point, atol=1e-5)


def test_the_best_point_of_a_peaked_loss_is_kept_first_and_last_included():
    goal = jrb.Goal(lambda out, y: -jnp.abs(out - y), lambda out, y: out > 9)
    x, peaks = np.full((3, 1), 0.5, np.float32), np.array([0.51, 0.9, 0.69], np.float32)
    attack = jrb.PGD(2, step_size=0.5, start="clean", history=True)
    model = jrb.from_function(lambda x: x[:, 0])
    result = jrb.run(attack, model, jrb.Linf(0.4), x, peaks, key=KEY, goal=goal)
    np.testing.assert_allclose(result.x_adv[:, 0], [0.5, 0.9, 0.7], atol=1e-6)
    np.testing.assert_allclose(result.loss, result.history.max((1, 2)))
    np.testing.assert_allclose(result.history[1, 0], [-0.4, -0.2, 0], atol=1e-6)


def test_a_step_size_meant_as_absolute_draws_a_warning():
    with pytest.warns(UserWarning, match="fraction of eps"):
        jrb.PGD(10, step_size=2 / 255)


@pytest.mark.parametrize(
    "settings",
    [
        {"steps": -1},
        {"steps": 2.5},
        {"restarts": 0},
        {"step_size": np.nan},
        {"start": "random"},
        {"loss": "ce"},
        {"optimiser": optax.adam},
        {"eot_samples": 0},
    ],
)
def test_a_bad_setting_is_refused_by_name(settings):
    with pytest.raises(jrb.InputError, match=next(iter(settings))):
        jrb.PGD(**settings)
