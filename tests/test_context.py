"""Context and per-row limits through every entry point, against closed forms."""

import collections
from dataclasses import replace

import jax
import numpy as np
import pytest

import jaxrobust as jrb
from tests import padded
from tests.models import KEY
from tests.padded import CONTEXT, CORRECT, FREE, MODEL, ROWS, W, X, Y

pytestmark = pytest.mark.integration

FALLS = np.arange(ROWS) % 2 == 0
FLIPS = FALLS & CORRECT
THREAT = padded.threat("Linf", FALLS)
ORDER = np.random.default_rng(1).permutation(ROWS)
OPTIONS = {"key": KEY, "context": CONTEXT}
PGD = jrb.APGD(20, targets=2)


def evaluate(threat=THREAT, x=X, y=Y, **options):
    return jrb.evaluate(MODEL, threat, x, y, **OPTIONS | {"preset": "quick"} | options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("context")


@pytest.fixture(scope="module")
def report(folder):
    return evaluate(folder=folder)


def test_exactly_the_rows_within_their_own_reach_flip(report):
    assert report.reportable, report.verdict
    np.testing.assert_array_equal(report.examples.clean_correct, CORRECT)
    np.testing.assert_array_equal(report.examples.success, FLIPS)
    change = abs(report.examples.x_adv - X)
    assert not (change * ~FREE).any()
    assert (change.max((1, 2)) <= 1.0001 * THREAT.over_rows("eps")).all()


def test_shuffled_batches_keep_each_row_with_its_context(report):
    batches = [
        {"inputs_embeds": X[rows], "labels": Y[rows], **padded.context(rows)}
        for rows in np.split(ORDER, [5, 16])
    ]
    threat = padded.threat("Linf", FALLS, ORDER)
    shuffled = evaluate(threat, batches, None, context=None, row_ids=ORDER)
    assert shuffled.reportable
    np.testing.assert_array_equal(shuffled.examples.success, FLIPS[ORDER])
    np.testing.assert_allclose(shuffled.examples.x_adv, report.examples.x_adv[ORDER], atol=1e-5)


def test_it_is_verified_from_its_folder_alone(report, folder):
    loaded = jrb.load(folder)
    jax.tree.map(np.testing.assert_array_equal, loaded.inputs.context, CONTEXT)
    assert jrb.verify(folder, MODEL)
    assert "digest is the report's" in jrb.verify(loaded, MODEL).finding
    loaded.inputs.limits["eps"] = loaded.inputs.limits["eps"] / 2
    assert jrb.verify(loaded, MODEL).evidence["flips_lost"] == np.flatnonzero(FLIPS).tolist()


def test_a_context_in_a_container_of_the_users_is_given_again(report, tmp_path):
    context = collections.namedtuple("Context", CONTEXT)(**CONTEXT)
    model = jrb.from_function(lambda x, own: padded.pooled(W, x, own._asdict()))
    replace(report, inputs=replace(report.inputs, context=context)).save(tmp_path)
    assert jrb.verify(tmp_path, model, context=context)


def test_a_folder_is_resumed_only_with_the_same_context_and_limits(report, folder):
    np.testing.assert_array_equal(evaluate(folder=folder).examples.x_adv, report.examples.x_adv)
    with pytest.raises(jrb.InputError, match="What changed: data"):
        evaluate(folder=folder, context=padded.context(ORDER))
    with pytest.raises(jrb.InputError, match="What changed: threat"):
        evaluate(padded.threat("Linf", FALLS, ORDER), folder=folder)


@pytest.mark.parametrize("entry", [jrb.evaluate, jrb.measure, jrb.minimum_perturbation, jrb.tune])
@pytest.mark.parametrize(
    ("threat", "context", "named"),
    [
        (THREAT, padded.context(slice(5)), r"context\['gain'\]"),
        (jrb.Linf(jrb.PerRow(np.ones(5)), None), CONTEXT, "eps"),
        (jrb.Linf(0.1, None, jrb.PerRow(FREE[:5])), CONTEXT, "mask"),
        (jrb.Linf(0.1, None, jrb.PerRow(FREE[..., 0])), CONTEXT, "mask"),
        (jrb.Linf(0.1, (jrb.PerRow(X[:5]), None)), CONTEXT, "bound"),
    ],
)
def test_a_mismatch_is_named_before_the_model_is_called(entry, threat, context, named):
    def never(x, context):
        raise AssertionError("The model was called.")

    with pytest.raises(jrb.InputError, match=named):
        entry(jrb.from_function(never), threat, X, Y, key=KEY, context=context)


@pytest.mark.slow
@pytest.mark.parametrize("where", [{"tile": 1}, {"tile": 5, "devices": 1}, {"devices": 2}])
def test_tiles_and_devices_part_no_row_from_its_context(where):
    rows = ORDER[:-1]  # An odd number, so that one device is padded.
    options = {"key": KEY, "context": padded.context(rows), **where}
    found = jrb.run(PGD, MODEL, padded.threat("Linf", FALLS, rows), X[rows], Y[rows], **options)
    np.testing.assert_array_equal(found.success, FLIPS[rows])


@pytest.mark.slow
def test_rows_that_are_streamed_in_blocks(monkeypatch):
    monkeypatch.setattr("jaxrobust.host.blocks.BLOCK_BYTES", 1)
    rows = np.resize(ORDER, 1100)
    threat = padded.threat("Linf", FALLS, rows)
    found = evaluate(threat, X[rows], Y[rows], context=padded.context(rows))
    assert found.reportable, found.verdict
    np.testing.assert_array_equal(found.examples.success, FLIPS[rows])


@pytest.mark.slow
def test_measure_under_jit_vmap_and_sharding():
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("rows",))
    by_rows = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("rows"))
    x, y, context = jax.device_put((X, Y, CONTEXT), by_rows)

    def measure(eps, x, y, context):
        threat = jrb.Linf(jrb.PerRow(eps), None, jrb.PerRow(FREE))
        return jrb.measure(MODEL, threat, x, y, key=KEY, context=context, preset="quick")

    radii = np.stack([padded.threat("Linf", falls).over_rows("eps") for falls in (FALLS, ~FALLS)])
    measured = jax.jit(jax.vmap(measure, (0, None, None, None)))(radii, x, y, context)
    np.testing.assert_array_equal(measured.examples.success, [FLIPS, ~FALLS & CORRECT])
    report = measured[1].report(MODEL)
    assert report.robust_accuracy == FLIPS.mean()
    assert jrb.verify(report, MODEL)


@pytest.mark.slow
def test_a_stochastic_model_gets_its_context_and_then_its_key():
    model = jrb.from_function(padded.noisy, W, stochastic=True)
    report = jrb.evaluate(model, THREAT, X, Y, preset="quick", **OPTIONS)
    assert report.reportable, report.verdict
    ranked = np.sort(padded.LOGITS)
    clear = ranked[:, -1] - ranked[:, -2] > 0.7  # 0.3 of this is three times the noise.
    assert clear.sum() > ROWS / 2
    np.testing.assert_array_equal(report.examples.success[clear], FLIPS[clear])
    assert jrb.verify(report, model)


@pytest.mark.slow
@pytest.mark.parametrize("labels", [Y, None])
def test_minimum_distances_within_each_rows_own_cap(labels):
    falls = np.arange(ROWS) % 4 > 0
    threat = padded.threat("L2", falls)
    report = jrb.minimum_perturbation(MODEL, threat, X, labels, preset="quick", **OPTIONS)
    flips = falls if labels is None else falls & CORRECT
    assert report.reportable, report.verdict
    np.testing.assert_array_equal(report.examples.success, flips)
    true = padded.distances("L2")[flips]
    np.testing.assert_allclose(report.examples.distance[flips], true, rtol=0.01)
    assert jrb.verify(report, MODEL)


@pytest.mark.slow
def test_a_sweep_scales_each_rows_radius():
    grid = {"eps": [0.5 * THREAT.eps, THREAT.eps, 2 * THREAT.eps]}
    found = jrb.sweep(PGD, grid, MODEL, THREAT, X, Y, **OPTIONS)
    np.testing.assert_array_equal(found.flipped, [CORRECT & False, FLIPS, CORRECT])
    np.testing.assert_array_equal(found.examples.success, FLIPS)
    tuned = jrb.tune(MODEL, THREAT, X, Y, attack=PGD, grid={"steps": [1, 20]}, **OPTIONS)
    np.testing.assert_array_equal(tuned.examples.success, FLIPS)


@pytest.mark.slow
def test_transfer_gives_surrogate_and_target_each_rows_context():
    oracle = jrb.Oracle(lambda x, context: padded.pooled(W, x, context), output="logits")
    report = jrb.evaluate_transfer(oracle, MODEL, THREAT, X, Y, budget=4, diversity=0, **OPTIONS)
    np.testing.assert_array_equal(report.examples.success, FLIPS)


class TestAMetric:
    """The largest error of one linear output is the clean error plus eps times a dual norm."""

    model = jrb.from_function(lambda x, context: padded.pooled(W, x, context)[:, 0])
    y, goal = padded.LOGITS[:, 0] - 0.5, jrb.Regression()
    slopes = abs(CONTEXT["gain"]) * (FREE * abs(W[..., 0])).sum((1, 2))
    worst = (0.5 + THREAT.over_rows("eps") * slopes) ** 2
    arguments = model, THREAT, X, y

    def test_without_a_success_there_is_no_minimum(self):
        with pytest.raises(jrb.InputError, match="no rule for success"):
            jrb.minimum_perturbation(*self.arguments, goal=self.goal, **OPTIONS)

    @pytest.mark.slow
    def test_run_and_measure_reach_the_worst_case(self, tmp_path):
        found = jrb.run(jrb.PGD(20, start="clean"), *self.arguments, goal=self.goal, **OPTIONS)
        np.testing.assert_allclose(found.metric, self.worst, rtol=1e-3)
        measured = jrb.measure(*self.arguments, goal=self.goal, preset="quick", **OPTIONS)
        report = measured.report(self.model)
        assert report.metric.worst == pytest.approx(self.worst.mean(), rel=1e-3)
        report.save(tmp_path)
        assert jrb.verify(tmp_path, self.model)
        other = jrb.from_function(lambda x, context: padded.pooled(W, x, context)[:, 1])
        assert jrb.verify(tmp_path, other).evidence["metric_differs"]

    @pytest.mark.slow
    def test_sweep_and_tune_rank_by_it(self):
        attack, grid = jrb.PGD(2, start="clean"), {"step_size": [0.01, 1.0, 0.1]}
        swept = jrb.sweep(attack, grid, *self.arguments, goal=self.goal, **OPTIONS)
        tuned = jrb.tune(*self.arguments, attack=attack, grid=grid, goal=self.goal, **OPTIONS)
        assert swept.best_settings == tuned.best_settings == {"step_size": 1.0}
        np.testing.assert_allclose(swept.metrics[1], self.worst, rtol=1e-3)
        assert "squared error" in swept.table()
        assert "squared error" in swept.plot().get_title()


@pytest.mark.slow
def test_each_rows_own_bounds():
    room = THREAT.over_rows("eps", X.ndim) * FREE
    report = evaluate(jrb.Linf(np.inf, (jrb.PerRow(X - room), jrb.PerRow(X + room))))
    assert report.reportable, report.verdict
    np.testing.assert_array_equal(report.examples.success, FLIPS)
    assert jrb.verify(report, MODEL)


@pytest.mark.slow
class TestATable:
    """A category and a count, with a context. Brute force gives each row's nearest flip."""

    valid = np.array([[*np.eye(3)[c], n] for c in range(3) for n in range(5)], np.float32)
    w = np.array([1.0, -0.6, 0.1, 0.35], np.float32)
    x, shift = np.resize(valid, (ROWS, 4)), np.linspace(-2.03, 0.52, ROWS, dtype=np.float32)
    y = (x @ w + shift > 0).astype(int)
    flips = (valid @ w + shift[:, None] > 0) != y[:, None]
    nearest = np.where(flips, abs(x[:, None] - valid).sum(2), np.inf).min(1)
    model = jrb.from_function(lambda w, x, shift: x @ w + shift, w, output="binary_logit")

    def call(self, entry, eps, **options):
        threat = jrb.L1(eps, (0, [1, 1, 1, 4]), levels=[0, 0, 0, 5], one_hot=[[0, 1, 2]])
        return entry(self.model, threat, self.x, self.y, key=KEY, context=self.shift, **options)

    def test_measure(self, tmp_path):
        report = self.call(jrb.measure, 2, preset="quick").report(self.model)
        assert report.reportable, report.verdict
        np.testing.assert_array_equal(report.examples.success, self.nearest <= 2)
        report.save(tmp_path)
        assert jrb.verify(tmp_path, self.model)

    def test_minimum_perturbation(self):
        report = self.call(jrb.minimum_perturbation, 6, preset="quick")
        assert report.reportable, report.verdict
        found = np.where(report.examples.success, report.examples.distance, np.inf)
        np.testing.assert_allclose(found, self.nearest, atol=1e-5)
        assert (report.examples.x_adv[:, None] == self.valid).all(2).any(1).all()
