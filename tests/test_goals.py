"""The ready goals' metrics, losses and settings, and what they refuse, with no search."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrobust as jrb
from jaxrobust.objectives.goals import rebuild_goal
from jaxrobust.objectives.rule import row_losses
from tests.models import KEY, linear, peer

RNG = np.random.default_rng(0)
LOGITS = RNG.normal(size=(6, 4, 5, 3)).astype(np.float32)
MASKS = np.where(RNG.random((6, 4, 5)) < 0.2, 255, RNG.integers(3, size=(6, 4, 5))).astype(np.uint8)
LAST = jrb.Segmentation(class_axis=-1, ignore_index=255)
NO_MARGIN = np.zeros(6, np.float32)


def measured(goal, outputs, y):
    return np.asarray(jax.jit(goal.measure)(outputs, goal.aim(y, len(y))))


def slopes(goal, outputs, y):
    aim = goal.aim(y, len(y))
    return np.asarray(
        jax.jit(jax.grad(lambda z: row_losses(goal, goal.loss, z, aim).sum()))(outputs)
    )


@pytest.mark.parametrize("metric", ["pixel_accuracy", "iou"])
def test_segmentation_metrics_are_scikit_learns_in_either_layout(metric):
    metrics = peer("sklearn.metrics")
    logits, masks = LOGITS.copy(), MASKS.copy()
    logits[0, ..., 2], masks[0][masks[0] == 2] = -9, 0  # One row lacks a class altogether.
    pairs = [(y[y != 255], z.argmax(-1)[y != 255]) for y, z in zip(masks, logits, strict=True)]
    expected = [
        metrics.jaccard_score(*pair, average="macro")
        if metric == "iou"
        else metrics.accuracy_score(*pair)
        for pair in pairs
    ]
    last = jrb.Segmentation(class_axis=-1, ignore_index=255, metric=metric)
    first = jrb.Segmentation(class_axis=1, ignore_index=255, metric=metric)
    assert measured(last, logits, masks) == pytest.approx(expected)
    as_in_torch = np.moveaxis(logits, -1, 1), masks[:, None].astype(np.float32)
    assert measured(first, *as_in_torch) == pytest.approx(expected)


def test_one_logit_a_pixel_is_two_classes():
    scores, masks = LOGITS[..., :1], MASKS == 1
    expected = ((scores[..., 0] > 0) == masks).mean((1, 2))
    assert measured(jrb.Segmentation(class_axis=None), scores, masks) == pytest.approx(expected)


def test_the_pixel_loss_favours_pixels_about_to_flip_at_any_scale():
    leads = np.array([[0.2, 8, -8, 0.2]], np.float32)  # Near, far, flipped and ignored.
    logits, y = np.stack([leads, 0 * leads], axis=-1), np.array([[0, 0, 0, 255]])
    near, far, flipped, ignored = gradient = slopes(LAST, logits, y)[0, :, 1]
    assert near > 100 * max(far, flipped)
    assert min(far, flipped) > ignored == 0
    for scale in (1e-4, 1e4):
        assert scale * slopes(LAST, scale * logits, y)[0, :, 1] == pytest.approx(gradient, rel=1e-3)


def test_a_masked_class_and_an_empty_row_leave_the_gradient_finite():
    logits, masks = LOGITS.copy(), MASKS.copy()
    logits[..., 2], masks[0] = -np.inf, 255
    assert np.isfinite(slopes(LAST, logits, masks)).all()
    assert np.isnan(measured(LAST, logits, masks)).tolist() == [True] + [False] * 5


def test_an_error_of_zero_has_a_finite_gradient():
    assert not slopes(jrb.Regression(), LOGITS, LOGITS).any()


def test_a_column_of_values_is_not_broadcast_against_a_line():
    outputs, y = LOGITS[:, 0, 0, :1], np.arange(6)
    assert measured(jrb.Regression(), outputs, y) == pytest.approx((outputs[:, 0] - y) ** 2)


@pytest.mark.parametrize(
    ("goal", "y", "met"),
    [
        (jrb.TopK(2), [2], True),
        (jrb.TopK(2), [1], False),
        (jrb.MultiLabel(), [[1, 0, 1, 0]], True),
        (jrb.MultiLabel(), [[1, 0, 0, 0]], False),
    ],
)
def test_a_tie_is_a_success_exactly_where_it_would_be_a_clean_error(goal, y, met):
    aim, tied = goal.aim(np.array(y), 1), jnp.array([[1.0, -0.0, 0.0, -1]])
    assert goal.correct(tied, aim).tolist() == [not met]
    assert np.ravel(goal.decide(tied, aim, NO_MARGIN[:1])).tolist() == [met, False, met]


GOALS = {
    "regression": (jrb.Regression(0.5), LOGITS, 0 * LOGITS),
    "top-k": (jrb.TopK(2), LOGITS[:, 0, 0], np.zeros(6)),
    "multi-label": (jrb.MultiLabel(threshold=0.5), LOGITS[:, 0, 0], np.zeros((6, 3))),
    "label accuracy": (jrb.MultiLabel(metric="label_accuracy"), LOGITS[:, 0, 0], np.zeros((6, 3))),
    "segmentation": (
        jrb.Segmentation(class_axis=-1, ignore_index=np.uint8(255), metric="iou", threshold=0.9),
        LOGITS,
        MASKS,
    ),
}


@pytest.mark.parametrize(("goal", "outputs", "y"), GOALS.values(), ids=GOALS)
def test_nan_outputs_are_not_right_not_a_success_and_not_the_worst(goal, outputs, y):
    def verdicts(outputs, aim):
        return (
            goal.correct(outputs, aim),
            goal.met(outputs, aim),
            goal.harm(outputs, aim),
        )

    outputs = outputs.copy()
    outputs[..., 0] = np.nan
    correct, met, harm = jax.jit(verdicts)(outputs, goal.aim(y, 6))
    assert not np.any([correct, met])
    assert np.isneginf(harm).all()


@pytest.mark.parametrize("goal", [case[0] for case in GOALS.values()], ids=GOALS)
def test_a_ready_goal_is_rebuilt_from_json(goal):
    assert rebuild_goal(json.loads(json.dumps(goal.settings()))) == goal


def test_the_users_code_and_damaged_settings_are_not():
    assert rebuild_goal(jrb.Goal(jrb.margin, metric=jrb.margin).settings()) is None
    with pytest.raises(jrb.InputError, match="cannot be rebuilt"):
        rebuild_goal({"kind": "TopK", "n": 5})


BAD_SETTINGS = {
    "tolerance must": lambda: jrb.Regression(-1),
    "k must": lambda: jrb.TopK(1.5),
    "threshold must be one": lambda: jrb.MultiLabel(threshold=np.nan),
    "label_accuracy": lambda: jrb.MultiLabel(metric="f1"),
    "class_axis must": lambda: jrb.Segmentation(class_axis=3),
    "ignore_index must": lambda: jrb.Segmentation(class_axis=1, ignore_index=[0, 255]),
    "metric must": lambda: jrb.Segmentation(class_axis=1, metric="dice"),
    "from 0 to 1": lambda: jrb.Segmentation(class_axis=1, threshold=50),
    "success or metric": lambda: jrb.Goal(jrb.margin),
}


@pytest.mark.parametrize("message", BAD_SETTINGS)
def test_a_bad_setting_is_named(message):
    with pytest.raises(jrb.InputError, match=message):
        BAD_SETTINGS[message]()


MODEL, X, Y = linear(classes=4, rows=6)
DENSE = jrb.from_function(lambda x: x[:, :1, None, None] * LOGITS[0])
FIRST = jrb.Segmentation(class_axis=1, ignore_index=255)
MISFITS = {
    r"y must have 6 rows": (MODEL, jrb.Regression(), np.zeros((5, 4))),
    r"y must have one value for each output.*\(3,\).*\(4,\)": (MODEL, jrb.Regression(), X[:, :3]),
    r"y must be finite, but row 0": (MODEL, jrb.Regression(), np.full((6, 4), np.nan)),
    r"y must have one value for each output": (MODEL, jrb.MultiLabel(), Y > 0),
    r"y must have a 0 or a 1.*-1": (MODEL, jrb.MultiLabel(), 2 * np.eye(4)[Y] - 1),
    r"k must be less than the model's 4": (MODEL, jrb.TopK(4), Y),
    r"y holds class 4": (MODEL, jrb.TopK(2), 0 * Y + 4),
    r"y has rows of shape \(4, 5\).*Check class_axis": (DENSE, FIRST, MASKS),
    r"If y is one-hot": (DENSE, LAST, LOGITS > 0),
    r"y must hold whole class numbers": (DENSE, LAST, MASKS / 255),
    r"pass ignore_index=255": (DENSE, jrb.Segmentation(class_axis=-1), MASKS),
    r"needs axes for rows, classes and pixels": (MODEL, LAST, MASKS),
    r"y has 2 columns, but the model has 4": (MODEL, None, np.full((6, 2), 0.5)),
    r"The metric must give one value a row": (
        MODEL,
        jrb.Goal(jrb.margin, metric=lambda z, y: z.mean()),
        Y,
    ),
    r"goal is a class": (MODEL, jrb.Regression, Y),
}


@pytest.mark.parametrize("message", MISFITS)
def test_labels_that_do_not_fit_are_refused(message):
    model, goal, y = MISFITS[message]
    with pytest.raises(jrb.InputError, match=message):
        jrb.evaluate(model, jrb.Linf(0.1), X, y, key=KEY, goal=goal)


def test_a_classifiers_loss_and_a_detector_are_refused():
    arguments, options = (MODEL, jrb.Linf(0.1), X, X[:, :4]), {"key": KEY, "goal": jrb.Regression()}
    with pytest.raises(jrb.InputError, match=r"loss=dlr.*Regression"):
        jrb.run(jrb.PGD(loss=jrb.dlr), *arguments, **options)
    with pytest.raises(jrb.InputError, match="detector= suits only"):
        jrb.evaluate(*arguments, detector=lambda x: x[:, 0], **options)
