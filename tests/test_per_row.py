import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrobust as jrb
from jaxrobust.threats import PerRow
from jaxrobust.threats.inputs import read_inputs

RNG = np.random.default_rng(0)
X = RNG.uniform(0.3, 0.7, (4, 3)).astype(np.float32)
EPS = np.float32([0, 0.1, 0.3, 1.7])
UPPER, MASK = np.float32([0.7, 0.8, 0.9, 1]), RNG.random((4, 3)) < 0.7


def projected(threat, points):
    shared, limits = threat.split()
    return shared.map(lambda own, point, origin: own.project(point, origin), limits, points, X)


def radii(shared, limits):
    return shared.map(lambda own: own.eps, limits)


@pytest.mark.parametrize("kind", [jrb.Linf, jrb.L2, jrb.L1, jrb.L0])
def test_each_row_gets_the_threat_that_it_would_have_alone(kind):
    def build(eps, upper, mask):
        return kind(eps, bounds=(0, upper), mask=mask)

    together = jax.jit(lambda *own: projected(build(*map(PerRow, own)), X + 1))(EPS, UPPER, MASK)
    project = jax.jit(lambda threat, origin: threat.project(origin + 1, origin))
    alone = [project(build(*own), x) for x, *own in zip(X, EPS, UPPER, MASK, strict=True)]
    np.testing.assert_allclose(together, alone, atol=1e-6)


def test_a_radius_for_each_row_and_feature():
    eps = RNG.uniform(0, 0.2, X.shape).astype(np.float32)
    np.testing.assert_array_equal(projected(jrb.Linf(PerRow(eps)), X + 1), X + eps)


def test_another_radius_scales_every_row_and_zero_stays_zero():
    threat = jrb.L2(PerRow(EPS))
    shared, limits = threat.split()
    np.testing.assert_array_equal(radii(shared.with_eps(shared.eps), limits), EPS)
    np.testing.assert_allclose(radii(shared.with_eps(3.4), limits), 2 * EPS, rtol=1e-6)
    np.testing.assert_allclose(radii(*threat.with_eps(3.4).split()), 2 * EPS, rtol=1e-6)
    np.testing.assert_array_equal(radii(shared.with_eps(np.inf), limits), [0] + [np.inf] * 3)
    np.testing.assert_array_equal(shared.with_rows(limits).split()[1]["eps"], EPS)


def test_an_infinite_radius_in_one_row_leaves_the_others_theirs():
    shared, limits = jrb.L2(PerRow([0.25, np.inf])).split()
    np.testing.assert_array_equal(radii(shared, limits), [0.25, np.inf])
    np.testing.assert_array_equal(radii(shared.with_eps(0.5), limits), [0.25, 0.5])


def test_a_subclass_that_sets_only_the_released_fields_still_works():
    class Own(jrb.Linf):
        scale: float

        def __init__(self, scale):
            self.eps, self.lower, self.upper = np.float32([0.1, 0, 1])
            self.mask, self.levels, self.scale = None, None, scale

    wider = jax.jit(lambda threat: projected(threat.with_eps(0.2), X + 1))(Own(2.0))
    np.testing.assert_allclose(wider, X + 0.2)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jrb.Linf(PerRow(0.1)), "entry for each row"),
        (lambda: jrb.Linf(PerRow(EPS[:3])), "eps is a PerRow of 3 rows, but x has 4"),
        (lambda: jrb.Linf(PerRow(EPS), mask=PerRow(MASK[:2])), "eps has 4, mask has 2"),
        (lambda: jrb.Linf(0.1, mask=PerRow(MASK[:, :2])), r"mask is a PerRow of shape \(4, 2\)"),
        (lambda: jrb.Linf(0.1, mask=MASK), "jrb.PerRow"),
        (lambda: jrb.L2(EPS), "jrb.PerRow"),
        (lambda: jrb.L2(PerRow(X)), "one eps for each row"),
        (lambda: jrb.L2(PerRow(-EPS)), "zero or more"),
        (lambda: jrb.L2(1, bounds=PerRow(X)), "each bound by itself"),
        (lambda: jrb.L2(1, bounds=(0.75, PerRow(UPPER))), "in that order"),
        (lambda: jrb.L2(1, bounds=(0, PerRow([1, 1, 0.1, 1]))), "Row 2 .* that row's bounds"),
        (lambda: jrb.L2(PerRow(EPS)).project(jnp.ones(3), jnp.ones(3)), "differs by row"),
    ],
)
def test_a_mismatch_is_refused_by_name(build, message):
    with pytest.raises(jrb.InputError, match=message):
        read_inputs(X, build())


def test_a_mask_over_tokens_is_never_taken_for_one_over_channels():
    with pytest.raises(jrb.InputError, match=r"such as \(4, 3, 1\)"):
        read_inputs(np.zeros((4, 3, 3)), jrb.Linf(0.1, mask=PerRow(MASK)))


def test_each_row_has_its_own_grid():
    threat = jrb.Linf(1, bounds=(0, PerRow([2, 3])), levels=3)
    read_inputs([[1.0], [1.5]], threat)
    with pytest.raises(jrb.InputError, match="level"):
        read_inputs([[1.5], [1.5]], threat)
