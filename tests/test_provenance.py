"""A fingerprint tells apart whatever would change a result."""

import functools
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxrobust as jrb
from jaxrobust.host.provenance import fingerprint
from jaxrobust.objectives.rule import Aim

X, AIM, A, B = np.zeros((2, 4), np.float32), Aim(np.arange(2)), np.ones(2), np.arange(2.0)


def digests(threat=jrb.Linf(1), context=None, goal=None):  # noqa: B008
    shared, limits = threat.split()
    return tuple(fingerprint(None, shared, X, AIM, {"goal": goal}, context, limits).values())


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("context", [None, A, B, (A, B), (B, A), {"a": A}, {"b": A}]),
        (
            "threat",
            [
                jrb.Linf(1),
                jrb.Linf(jrb.PerRow(B)),
                jrb.Linf(jrb.PerRow(B[::-1])),
                jrb.Linf(1, (0, jrb.PerRow(B))),
                jrb.Linf(1, levels=2),
                jrb.Linf(1, levels=[2, 0, 0, 0]),
                jrb.Linf(1, levels=[0, 2, 0, 0]),
                jrb.Linf(1, one_hot=[[0, 1], [2, 3]]),
                jrb.Linf(1, one_hot=[[0, 1, 2, 3]]),
            ],
        ),
        (
            "goal",
            [
                None,
                jrb.TopK(2),
                jrb.TopK(3),
                jrb.Regression(),
                jrb.Regression(0.5),
                jrb.Segmentation(class_axis=1),
                jrb.Segmentation(class_axis=1, ignore_index=255),
                jrb.Segmentation(class_axis=1, metric="iou"),
            ],
        ),
    ],
)
def test_each_has_its_own(name, values):
    assert len({digests(**{name: value}) for value in values}) == len(values)


def test_plain_data_keep_the_digest_that_the_first_release_gave_them():
    old = jrb.load(Path(__file__).parent / "saved/v1/evaluation")
    new = fingerprint(None, old.rebuild_threat(), old.inputs.x, Aim(old.inputs.y), {})
    for name in "data", "threat":
        assert new[name] == old.provenance.fingerprint[name]


def above(outputs, y, limit):
    return outputs[:, 0] - limit


@pytest.mark.parametrize(
    "loss",
    [
        lambda limit: lambda outputs, y: above(outputs, y, limit),
        lambda limit: lambda outputs, y: above(outputs, y, np.full(2, limit)),
        lambda limit: jax.jit(functools.partial(above, limit=limit)),
    ],
)
@pytest.mark.parametrize(
    "holder",
    [
        lambda loss: {"goal": jrb.Goal(loss, metric=jrb.margin)},
        lambda loss: {"goal": jrb.Goal(jrb.margin, lambda outputs, y: loss(outputs, y) > 0)},
        lambda loss: {"stages": [jrb.PGD(loss=loss)]},
    ],
)
def test_a_users_function_is_known_by_what_it_computes(loss, holder):
    model = jrb.from_function(lambda x: x)
    one, again, two = (
        fingerprint(model, jrb.Linf(1), X, AIM, holder(loss(limit))) for limit in (1.0, 1.0, 2.0)
    )
    assert one == again != two
