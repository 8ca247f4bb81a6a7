"""`run`: goals, restarts, hard numerics and random models."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrobust as jrb
from tests.models import (
    KEY,
    affine,
    boundary_distance,
    cnn,
    linear,
    linear_params,
    noisy_affine,
    splitting_eps,
)


def test_clean_errors_are_left_alone_unless_the_whole_budget_is_asked_for():
    model, x, y = linear()
    y[:5] = 1 - y[:5]
    result = jrb.run(jrb.PGD(), model, jrb.Linf(0.3), x, y, key=KEY)
    np.testing.assert_array_equal(result.x_adv[:5], x[:5])
    assert (result.status[:5] == jrb.Status.CLEAN_ERROR).all()
    assert (result.status[5:] == jrb.Status.SUCCESS).all()
    assert result.points.max() < 5
    spent = jrb.run(jrb.PGD(), model, jrb.Linf(0.3), x, y, key=KEY, until="budget")
    assert (spent.points == 41).all()
    assert not spent.success[:5].any()
    np.testing.assert_allclose(np.abs(spent.x_adv - x), 0.3, atol=1e-6)


@pytest.mark.parametrize("scale", [1e-10, 1e-25])
def test_tiny_logits_give_the_same_result(scale):
    model, x, y = linear()
    threat = jrb.L2(splitting_eps(boundary_distance(model, x, y, "L2")))
    plain, scaled = (
        jrb.run(jrb.PGD(), m, threat, x, y, key=KEY) for m in (model, linear(scale=scale)[0])
    )
    np.testing.assert_array_equal(scaled.success, plain.success)
    np.testing.assert_allclose(scaled.x_adv, plain.x_adv, atol=1e-4)


def test_a_zero_or_infinite_gradient_is_counted_for_its_row_alone():
    def score(x):
        return jnp.where(x[:, 0] > 0.8, 1.0, 0.25 - x[:, 1] - 0.01 * jnp.sqrt(x[:, 2]))

    x = np.array([[0.95, 0.2, 0.5], [0.1, 0.2, 0.5], [0.1, 0.2, 0], [0.1, 0, 0]], np.float32)
    model = jrb.from_function(score, output="binary_logit")
    result = jrb.run(jrb.PGD(start="clean"), model, jrb.L2(0.1), x, [1] * 4, key=KEY)
    assert np.isfinite(result.x_adv).all()
    statuses = [jrb.Status(code).name for code in result.status.tolist()]
    assert statuses == ["ZERO_GRADIENT", "SUCCESS", "SUCCESS", "NON_FINITE"]
    assert result.zero_gradients.tolist() == [41, 0, 0, 0]
    assert result.non_finite.tolist() == [0, 0, 1, 1]


def test_nan_logits_are_never_a_success():
    model = jrb.from_function(lambda x: jnp.log(x[:, 0] - 0.45) + 99, output="binary_logit")
    result = jrb.run(jrb.PGD(), model, jrb.Linf(0.1), np.float32([[0.5]]), [1], key=KEY)
    assert result.status.item() == jrb.Status.NON_FINITE
    assert np.isfinite(result.loss).all()


def test_more_restarts_never_lose_a_success_or_change_its_point():
    model, x, y = cnn()
    weak = [jrb.PGD(1, restarts, step_size=0.5) for restarts in (1, 4, 16)]
    results = [jrb.run(attack, model, jrb.Linf(0.03), x, y, key=KEY) for attack in weak]
    for fewer, more in itertools.pairwise(results):
        np.testing.assert_array_equal(more.x_adv[fewer.success], fewer.x_adv[fewer.success])
        assert (more.loss >= fewer.loss)[~more.success].all()
    assert results[2].success.sum() > results[0].success.sum()


def test_l2_masks_the_gradient_before_normalising_it():
    model = jrb.from_function(lambda x: 1e6 * (x[:, 0] - 0.5) + x[:, 1], output="binary_logit")
    threat, x = jrb.L2(0.25, mask=[False, True]), np.float32([[0.5, 0.5]])
    for attack in (jrb.FGSM(), jrb.PGD()):
        np.testing.assert_allclose(
            jrb.run(attack, model, threat, x, [1], key=KEY).x_adv, [[0.5, 0.25]], atol=1e-6
        )


@pytest.mark.parametrize("kind", [jrb.Linf, jrb.L2])
def test_zero_and_infinite_eps(kind):
    model, x, y = linear()
    x[0, 0] = -3e-8
    y = np.asarray(model(x)).argmax(1)
    np.testing.assert_array_equal(jrb.run(jrb.PGD(), model, kind(0), x, y, key=KEY).x_adv, x)
    assert jrb.run(jrb.PGD(), model, kind(np.inf), x, y, key=KEY).success.all()


@pytest.mark.parametrize("norm", ["Linf", "L2"])
def test_large_features_lose_no_success_to_rounding(norm):
    model, x, y = linear()
    distance = boundary_distance(model, x, y, norm)
    shifted = jrb.from_function(lambda params, x: affine(params, x - 300), linear_params())
    eps = splitting_eps(distance)
    result = jrb.run(jrb.PGD(), shifted, getattr(jrb, norm)(eps, bounds=None), x + 300, y, key=KEY)
    np.testing.assert_array_equal(result.success, distance < eps)
    assert result.distance.max() <= eps + np.spacing(np.float32(300))


def test_per_channel_bounds_and_eps():
    model, x, _ = linear(shape=(3, 2, 2))
    mean, std = (
        np.array([0.4, 0.5, 0.6]).reshape(3, 1, 1),
        np.array([0.1, 0.2, 0.4]).reshape(3, 1, 1),
    )
    x = ((x - mean) / std).astype(np.float32)
    threat = jrb.Linf(0.35 / std, bounds=(-mean / std, (1 - mean) / std))
    y = np.asarray(model(x)).argmax(1)
    result = jrb.run(jrb.PGD(loss="margin"), model, threat, x, y, key=KEY, until="budget")
    assert result.x_adv.dtype == np.float32
    pixels, clean = result.x_adv * std + mean, x * std + mean
    expected = np.clip(clean + 0.35 * np.sign(pixels - clean), 0, 1)
    np.testing.assert_allclose(pixels, expected, atol=1e-5)


def test_with_levels_a_success_is_on_the_grid_and_within_eps():
    model = jrb.from_function(lambda x: x[:, 0] - 99.7 / 255, output="binary_logit")
    x = np.float32([[100 / 255]])
    near = jrb.run(jrb.PGD(), model, jrb.Linf(0.6 / 255, levels=256), x, [1], key=KEY)
    assert not near.success.item()
    far = jrb.run(jrb.PGD(), model, jrb.Linf(1 / 255, levels=256), x, [1], key=KEY)
    assert far.success.item()
    assert far.x_adv.item() * 255 == pytest.approx(99, abs=1e-4)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_narrow_inputs_keep_their_dtype_and_their_budget(dtype):
    model, x, y = linear()
    x = jnp.asarray(x, dtype)
    result = jrb.run(jrb.PGD(), model, jrb.Linf(0.07), x, y, key=KEY)
    assert result.x_adv.dtype == dtype
    assert np.abs(np.float32(result.x_adv) - np.float32(x)).max() <= 0.07
    assert result.success.any()


def test_a_lead_within_rounding_is_a_success_if_there_is_no_wider_one():
    model = jrb.from_function(lambda x: jnp.stack([100 + x[:, 0], jnp.full(len(x), 100.5)], 1))
    x = np.float32([[0.6], [0.6 - 2e-5], [0.59]])
    found = jrb.run(jrb.PGD(), model, jrb.Linf(0.1), x, [0] * 3, key=KEY)
    assert found.success.tolist() == model(found.x_adv).argmax(1).tolist() == [0, 1, 1]


def test_a_targeted_success_is_the_target_and_nothing_else():
    model, x, y = linear(classes=5)
    targets = (y + 1) % 5
    result = jrb.run(jrb.PGD(), model, jrb.Linf(0.1), x, y, key=KEY, goal=jrb.Targeted(targets))
    predicted = np.asarray(model(result.x_adv)).argmax(1)
    np.testing.assert_array_equal(result.success, predicted == targets)
    assert 0 < result.success.sum() < len(x)


def test_a_custom_goal_attacks_a_model_with_one_output_a_pixel():
    x = np.random.default_rng(0).uniform(0.3, 0.7, (8, 4, 4)).astype(np.float32)
    model = jrb.from_function(lambda x: jnp.stack([0.5 - x, x - 0.5], axis=-1))
    goal = jrb.Goal(
        loss=lambda out, y: jrb.margin(out, y).mean((1, 2)),
        success=lambda out, y: (out.argmax(-1) != y).mean((1, 2)) > 0.5,
    )
    result = jrb.run(jrb.PGD(), model, jrb.Linf(0.1), x, np.int32(x > 0.5), key=KEY, goal=goal)
    np.testing.assert_array_equal(result.success, (np.abs(x - 0.5) < 0.1).mean((1, 2)) > 0.5)
    assert 0 < result.success.sum() < 8


def test_a_search_model_guides_but_never_gives_the_verdict():
    model, x, y = linear()
    distance = boundary_distance(model, x, y, "Linf")
    threat = jrb.Linf(splitting_eps(distance))
    blind = jrb.from_function(lambda w, x: affine(w, jax.lax.stop_gradient(x)), linear_params())
    eager = jrb.from_function(lambda w, x: affine(w, x) + jnp.array([1.0, 0]), linear_params())
    result = jrb.run(jrb.PGD(), blind, threat, x, y, key=KEY, search_model=eager)
    np.testing.assert_array_equal(result.success, distance < threat.eps)


def test_a_lucky_draw_is_no_success_but_eot_finds_real_ones():
    plain, x, y = linear()
    model = jrb.from_function(noisy_affine, linear_params(), stochastic=True)
    still = jrb.run(jrb.PGD(100), model, jrb.Linf(0.0), x, y, key=KEY)
    assert not still.success.any()
    assert (still.points[still.clean_correct] == 101).all()
    assert 0.02 < still.failure_probability.mean() < 0.5
    moved = jrb.run(jrb.PGD(eot_samples=4), model, jrb.Linf(0.3), x, y, key=KEY)
    np.testing.assert_array_equal(moved.success, moved.clean_correct)
    assert (plain(moved.x_adv).argmax(1) != y)[moved.success].all()
