"""Whatever the radius, the box, the mask and the key, an attack's output is within its threat."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxrobust as jrb
from jaxrobust import attacks
from tests.models import affine, linear_params

pytestmark = pytest.mark.integration

ORDERS = {jrb.Linf: np.inf, jrb.L2: 2, jrb.L1: 1, jrb.L0: 0}
CASES = [
    (jrb.FGSM(), jrb.L1),
    (jrb.PGD(5), jrb.L0),
    (jrb.APGD(10), jrb.L1),
    (jrb.MIM(5), jrb.L2),
    (jrb.FMN(10), jrb.Linf),
    (jrb.FAB(10, 2), jrb.L2),
    (jrb.DDN(10), jrb.L2),
    (jrb.Shor(10), jrb.L2),
    (jrb.SigmaZero(10), jrb.L0),
    (jrb.RadiusSearch(jrb.APGD(4), 3), jrb.L1),
    (jrb.TableSearch(4), jrb.L0),
    (jrb.Square(20), jrb.L2),
    (jrb.Square(20), jrb.L1),
    (jrb.NES(20, samples=2), jrb.L0),
    (jrb.SPSA(20, samples=2), jrb.Linf),
    (jrb.CoordinateDifferences(60), jrb.L1),
    (jrb.RandomNoise(20), jrb.L0),
    (jrb.RayS(40), jrb.Linf),
    (jrb.HopSkipJump(60), jrb.L2),
]
PARAMS = linear_params(3)
MODEL = jrb.from_function(affine, PARAMS)


def test_every_attack_is_covered():
    assert {attack.name for attack, _ in CASES} == set(attacks.__all__) & set(jrb.__all__)


@pytest.mark.parametrize(("attack", "kind"), CASES, ids=[attack.name for attack, _ in CASES])
@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 10**6), eps=st.sampled_from([0, 1e-4, 0.1, 1, 3, np.inf]))
def test_its_output_is_feasible_and_its_successes_are_real(attack, kind, seed, eps):
    rng = np.random.default_rng(seed)
    low, high = np.float32(rng.uniform(-1, 0.4, 12)), np.float32(rng.uniform(0.6, 2, 12))
    x = np.float32(rng.uniform(-1, 2, (8, 12))).clip(low, high)
    y, mask = affine(PARAMS, x).argmax(1), (rng.random(12) < 0.7) | (np.arange(12) == 0)
    key = np.array([0, seed], np.uint32)
    result = jrb.run(attack, MODEL, kind(eps, (low, high), mask), x, y, key=key, devices=1)
    found = np.asarray(result.x_adv)
    assert (
        np.linalg.norm(found.astype(float) - x, ORDERS[kind], axis=1).max()
        <= eps * (1 + 1e-5) + 3e-7
    )
    assert ((low <= found) & (found <= high)).all()
    np.testing.assert_array_equal(found[:, ~mask], x[:, ~mask])
    assert (affine(PARAMS, found).argmax(1) != y)[np.asarray(result.success)].all()
