"""`measure` is `evaluate` as one pure program, and users' stages and checks run in both."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from scipy import stats

import jaxrobust as jrb
from jaxrobust.checks import SanityCheck
from jaxrobust.core.search import attack_rows
from jaxrobust.stages import PRESETS, Stage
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

pytestmark = pytest.mark.integration

MODEL, X, Y = linear(classes=3, shape=(3, 7), rows=72)
DISTANCE = boundary_distance(MODEL, X, Y, "Linf")
THREAT = jrb.Linf(splitting_eps(DISTANCE))
COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute")


def test_jitted_and_sharded_it_gives_evaluates_report_and_moves_only_a_sample():
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,), devices=jax.devices("cpu"))
    x, y = jax.device_put((X, Y), NamedSharding(mesh, PartitionSpec("data")))
    compiled = jax.jit(jrb.measure).lower(MODEL, THREAT, x, y, key=KEY).compile()
    lines = compiled.as_text().splitlines()
    collectives = [line for line in lines if any(f" {name}(" in line for name in COLLECTIVES)]
    assert collectives
    sent = re.findall(r"\[(\d+),(?:3,7|21)\]", "\n".join(collectives))
    assert max(map(int, sent)) <= 32 < len(X) // 2  # The gradient check's sample.
    assert not [line for line in lines if "callback" in line and "custom-call" in line]

    measured = compiled(MODEL, THREAT, x, y, key=KEY)
    assert measured.examples.x_adv.sharding.is_equivalent_to(x.sharding, 3)
    report, expected = measured.report(MODEL), jrb.evaluate(MODEL, THREAT, x, y, key=KEY)
    assert report.robust_accuracy == np.mean(THREAT.eps < DISTANCE)
    assert [(a.name, a.rows, a.new_flips) for a in report.attacks] == [
        (a.name, a.rows, a.new_flips) for a in expected.attacks
    ]
    assert not report.differences(expected)
    assert jrb.verify(report, MODEL)


def test_vmapped_over_checkpoints_and_radii_with_a_mask_and_a_bad_row_among_them(tmp_path):
    def model_of(params):
        return jrb.from_function(
            lambda p, x: affine(p[0], jnp.where(p[1], jax.lax.stop_gradient(x), x)), params
        )

    scales, hidden = np.float32([1, 3, 1, 1]), np.array([False, False, True, False])
    weights = jax.tree.map(lambda w: np.stack([s * w for s in scales]), MODEL.weights)
    radii, rows = np.float32([THREAT.eps, 1e-5, THREAT.eps, THREAT.eps]), np.stack([X] * 4)
    rows[3, 5] = 2

    def measure(params, eps, x):
        return jrb.measure(model_of(params), jrb.Linf(eps), x, Y, key=KEY, preset="quick")

    measured = jax.jit(jax.vmap(measure))((weights, hidden), radii, rows)
    with pytest.raises(jrb.InputError, match=r"measured\[0\]"):
        measured.report()
    sound, narrow, masked, invalid = (measured[index].report() for index in range(4))
    assert sound.robust_accuracy == np.mean(THREAT.eps < DISTANCE)
    assert narrow.robust_accuracy == np.mean(DISTANCE > 1e-5)
    assert not masked.reportable
    assert masked.checks["gradient"].cause == "zero"
    assert "1 row(s) are not valid" in invalid.checks["model"].finding
    assert not invalid.reportable
    sound.save(tmp_path)
    assert str(jrb.load(tmp_path)) == str(sound)


def test_it_lowers_for_a_gpu_and_a_tpu_with_no_callback():
    model, x, y = cnn()
    examples = jax.jit(lambda x: jrb.measure(model, THREAT, x, y, key=KEY).examples.x_adv)
    text = export.export(examples, platforms=["cuda", "tpu"])(x).mlir_module()
    assert "stablehlo.convolution" in text
    assert not re.search(r"custom_call @\w*callback", text)


def test_a_repair_as_the_search_model_breaks_a_masked_model():
    model = jrb.from_function(lambda w, x: affine(w, jnp.round(x * 64) / 64), MODEL.weights)
    y = np.asarray(model(X)).argmax(1)
    options = {"key": KEY, "preset": "quick", "checks": False, "search_model": jrb.repair(model, X)}
    measured = jax.jit(lambda x: jrb.measure(model, THREAT, x, y, **options))(X)
    assert measured.examples.success[(THREAT.eps - 1 / 128 > DISTANCE) & (y == Y)].all()
    assert not measured.report().reportable


@pytest.mark.slow
def test_what_evaluate_refuses_in_a_model_fails_the_model_check():
    coupled = jrb.from_function(lambda w, x: affine(w, x - x.mean(0) + 0.5), MODEL.weights)
    softmax = jrb.from_function(lambda w, x: jax.nn.softmax(affine(w, x)), MODEL.weights)
    for model, words in ((coupled, "other rows of its batch"), (softmax, "softmax")):
        measured = jrb.measure(
            model, jrb.Linf(1e-4), X, Y, key=KEY, attacks=jrb.PGD(1, loss="log_odds")
        )
        assert words in measured.report().checks["model"].finding
        assert not measured.report().reportable


def test_a_stochastic_model_gets_its_expected_accuracy_under_jit():
    plain, x, y = linear(rows=71)
    model = jrb.from_function(noisy_affine, linear_params(), stochastic=True)
    measure = jax.jit(jrb.measure, static_argnames="preset")
    report = measure(model, jrb.Linf(0.02), x, y, key=KEY, preset="quick").report()
    margin = (boundary_distance(plain, x, y, "Linf") - 0.02) * np.abs(
        np.diff(plain.weights[0])
    ).sum()
    assert report.robust_accuracy == pytest.approx(
        stats.norm.cdf(margin / 0.5**0.5).mean(), abs=0.03
    )
    assert report.randomness.eot_samples == 4


class EveryTarget(Stage):
    attack: jrb.APGD

    def __call__(self, problem, state, key):
        return attack_rows(problem, state, self.attack, key, state.open)[0]


class FewFlips(SanityCheck):
    most: int

    def measure(self, problem, state, key):
        return state, jnp.sum(state.flipped)

    def verdicts(self, evidence):
        verdict = "pass" if evidence <= self.most else "fail"
        return [jrb.Check("few_flips", jrb.Verdict(verdict), f"{evidence} rows were flipped.")]


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.slow
def test_a_users_stage_and_check(traced):
    options = {
        "key": KEY,
        "preset": [EveryTarget("mine", jrb.APGD(20, targets=2)), *PRESETS["quick"]],
        "checks": [FewFlips(3)],
    }
    if traced:
        report = jax.jit(lambda x: jrb.measure(MODEL, THREAT, x, Y, **options))(X).report()
    else:
        report = jrb.evaluate(MODEL, THREAT, X, Y, **options)
    flips = np.sum(THREAT.eps > DISTANCE)
    assert (report.attacks[0].name, report.attacks[0].new_flips) == ("mine", flips)
    assert report.checks["few_flips"].finding == f"{flips} rows were flipped."
    assert report.verdict.startswith("WITHHELD. Failed: few_flips.")


class LeastLikely(Stage):
    shape: tuple = eqx.field(static=True)

    def __call__(self, problem, state, key):
        targets = state.clean.outputs.argmin(1).reshape(self.shape)
        attack = jrb.PGD(5, loss="margin")
        return attack_rows(problem, state, attack, key, state.open, targets=targets)[0]


def test_a_stage_may_give_one_target_a_row_or_a_table_of_them():
    def points(*shape):
        stages = [LeastLikely("least likely", shape)]
        return jrb.evaluate(MODEL, jrb.Linf(1e-4), X, Y, key=KEY, preset=stages, checks=False)

    report, w = points(72), MODEL.weights[0].T
    toward = np.sign(w[np.asarray(MODEL(X)).argmin(1)] - w[Y]).reshape(X.shape)
    moved = (report.examples.x_adv != X).any((1, 2))
    assert moved.sum() > 36
    np.testing.assert_array_equal(np.sign(report.examples.x_adv - X)[moved], toward[moved])
    np.testing.assert_array_equal(points(72, 1).examples.x_adv, report.examples.x_adv)
    with pytest.raises(jrb.InputError, match="targets must"):
        points(36, 2)


class FlipsInLastRows(SanityCheck):
    def measure(self, problem, state, key):
        return state, jnp.sum(state.flipped & (np.arange(1100) >= 1000))

    def verdicts(self, evidence):
        return [jrb.Check("last_rows", jrb.Verdict.PASS, "", evidence={"flips": int(evidence)})]


@pytest.mark.slow
def test_a_users_check_sees_all_rows_in_order_however_large_they_are(monkeypatch):
    monkeypatch.setattr("jaxrobust.host.blocks.BLOCK_BYTES", 1)
    model, x, y = linear(classes=3, shape=(3, 7), rows=1100)
    options = {"key": KEY, "preset": "quick", "checks": [FlipsInLastRows()]}
    report = jrb.evaluate(model, THREAT, x, y, **options)
    flips = np.sum(boundary_distance(model, x, y, "Linf")[1000:] < THREAT.eps)
    assert report.checks["last_rows"].evidence == {"flips": flips}


def test_a_stages_name_changes_no_draw():
    def points(name):
        stage = EveryTarget(name, jrb.APGD(1))
        return jrb.evaluate(
            MODEL, THREAT, X, Y, key=KEY, preset=[stage], checks=False
        ).examples.x_adv

    assert (points("a") != X).any()
    np.testing.assert_array_equal(points("a"), points("b"))


@pytest.mark.parametrize("options", [{"preset": [jrb.PGD()]}, {"preset": []}, {"checks": ["eot"]}])
def test_what_is_no_stage_or_check_is_refused(options):
    with pytest.raises(jrb.InputError, match=f"{next(iter(options))} must be"):
        jrb.measure(MODEL, THREAT, X, Y, key=KEY, **options)
