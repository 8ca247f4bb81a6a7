"""Steps that are far wider than eps are attacked at their edges, or the figure is withheld.

The oracle is a codec that rounds pairs of features in a rotated basis, before a linear model.
Each pair's reachable outputs can be listed, and so the exact survivors are known.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxrobust as jrb
from tests.models import KEY, affine, peer

pytestmark = pytest.mark.integration

ROWS, PAIRS, EPS, STEP = 48, 16, 0.01, 0.12
THREAT = jrb.Linf(EPS)
RNG = np.random.default_rng(0)
X = RNG.uniform(0.2, 0.8, (ROWS, 2 * PAIRS)).astype(np.float32)
W = RNG.normal(size=2 * PAIRS).astype(np.float32)
ROTATION = np.float32([[1, 1], [1, -1]]) / np.float32(2**0.5)
QUICK = {"key": KEY, "preset": "quick"}


def codec(x, rounding=jnp.round, step=STEP):
    pairs = x.reshape(len(x), -1, 2) @ ROTATION
    return (rounding(pairs / step) * step @ ROTATION).reshape(x.shape)


def classifier(stage):
    def apply(x):
        return (stage(x) - 0.5) @ W

    return jrb.from_function(apply, output="binary_logit")


def opaque(x, step=STEP):
    like = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return jax.pure_callback(lambda x: np.float32(codec(np.asarray(x), np.round, step)), like, x)


SCORES = (codec(X, np.round) - 0.5) @ W
Y = (SCORES > 0).astype(int)


def exact_survivors():
    moves = EPS * np.stack(np.meshgrid(*[np.linspace(-1, 1, 81)] * 2), -1).reshape(-1, 1, 2)
    points = (X.reshape(1, -1, 2) + moves).reshape(-1, 2 * PAIRS)
    terms = ((codec(points, np.round) - 0.5) * W).reshape(len(moves), ROWS, PAIRS, 2).sum(-1)
    return int(np.sum((terms * np.sign(SCORES)[:, None]).min(0).sum(1) > 0))


EXACT = exact_survivors()


def survivors(model, guide, x=X, y=Y):
    attack = jrb.PGD(40, step_size=2, decay=1, momentum=0.5, smoothing=0.1)
    found = jrb.run(attack, model, THREAT, x, y, key=KEY, search_model=guide)
    return int(np.sum(found.clean_correct & ~found.success))


def by_remainder(x):
    return x + 0.5 - (x + 0.5) % 1


def by_cast(x):
    return (x + 100.5).astype(jnp.int32) - 100.0


def fine_integers(x):
    return (256 * (x + 100.5)).astype(jnp.int32)


def by_table(x):
    return jnp.asarray(np.arange(64 * 32, dtype=np.float32) // 64 - 16)[
        (64 * (x + 16.5)).astype(int)
    ]


def by_thresholds(x):
    return jnp.sum(x[..., None] > np.arange(-16, 16) + 0.5, axis=-1) - 16.0


def by_nearest(x):
    levels = jnp.arange(-16.0, 17)
    return levels[jnp.abs(x[..., None] - levels).argmin(-1)]


def in_a_scan(x):
    return lax.map(jnp.round, x.T).T


ROUNDINGS = {
    "round": jnp.round,
    "remainder": by_remainder,
    "cast": by_cast,
    "integer division": lambda x: fine_integers(x) // 256 - 100.0,
    "shift": lambda x: (fine_integers(x) >> 8) - 100.0,
    "bit mask": lambda x: (fine_integers(x) & -256) / 256 - 100,
    "table": by_table,
    "thresholds": by_thresholds,
    "sorted search": lambda x: jnp.searchsorted(jnp.arange(-16, 16) + 0.5, x) - 16.0,
    "nearest level": by_nearest,
    "in a scan": in_a_scan,
    "in the user's bpda": jrb.bpda(jnp.round),
    "straight through": lambda x: x + lax.stop_gradient(jnp.round(x) - x),
}


def test_the_identity_falls_well_short_here():
    model = classifier(codec)
    assert survivors(model, jrb.repair(model, X)) >= EXACT + 4


@pytest.mark.parametrize("rounding", ROUNDINGS.values(), ids=ROUNDINGS)
def test_a_repair_for_the_threat_finds_the_edges_however_they_are_written(rounding):
    model = classifier(lambda x: codec(x, rounding))
    mended = jrb.repair(model, X, threat=THREAT)
    np.testing.assert_allclose(mended(X)[:, 1], SCORES, atol=1e-4)
    assert EXACT <= survivors(model, mended) <= EXACT + 1


@pytest.mark.parametrize(
    "truncate",
    [lambda x: x.astype(int), lambda x: jnp.sign(x) * jnp.floor(jnp.abs(x)), jnp.trunc],
    ids=["cast", "magnitude", "trunc"],
)
def test_a_dead_zone_has_no_edge_at_zero(truncate):
    x = np.float32([[0.02, -0.02, 0.98, -0.98, 1.5]] * 2)
    model = jrb.from_function(lambda x: 1.0 * truncate(x))
    mended = jrb.repair(model, x, threat=jrb.Linf(0.01, bounds=None))
    slopes = jax.grad(lambda x: mended(x).sum())(x)[0]
    assert max(slopes[:2]) < 0.3 < 2 < min(slopes[2:4])


def assert_exact(report):
    assert report.reportable, report
    assert report.checks["surrogate"].passed
    assert EXACT <= report.counts.n_survivors <= EXACT + 1


def assert_withheld(report, stage):
    check = report.checks["surrogate"]
    assert check.verdict == "fail"
    assert stage in check.finding
    assert not report.reportable


def test_evaluate_finds_the_edges_with_no_hint():
    report = jrb.evaluate(classifier(codec), THREAT, X, Y, **QUICK)
    assert_exact(report)
    assert "edges" in report.adaptations[0].action
    assert "the BPDA surrogate's outputs" in " ".join(str(report).split())


@pytest.mark.parametrize("kind", ["bpda", "custom_vjp"])
def test_and_within_a_straight_through_estimator(kind):
    rounding = jrb.bpda(jnp.round)
    if kind == "custom_vjp":
        rounding = jax.custom_vjp(lambda x: jnp.round(x))
        rounding.defvjp(lambda x: (jnp.round(x), None), lambda _, pull: (pull,))
    assert_exact(jrb.evaluate(classifier(lambda x: codec(x, rounding)), THREAT, X, Y, **QUICK))


@pytest.mark.parametrize("kind", ["plain", "detached"])
def test_and_in_pytorch(kind):
    torch = peer("torch")
    rotation, w = torch.tensor(ROTATION), torch.tensor(W)

    def module(x):
        pairs = x.unflatten(1, (-1, 2)) @ rotation / STEP
        levels = pairs.round() if kind == "plain" else pairs + (pairs.round() - pairs).detach()
        return ((levels * STEP @ rotation).flatten(1) - 0.5) @ w

    model = jrb.from_torch(module, output="binary_logit")
    assert_exact(jrb.evaluate(model, THREAT, X, Y, **QUICK))


def test_and_in_a_table_of_few_levels():
    assert_exact(jrb.evaluate(classifier(lambda x: codec(x, by_table)), THREAT, X, Y, **QUICK))


def test_and_in_onnx():
    from onnx import numpy_helper, parser

    proto = parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 18]>
        codec (float[rows, {2 * PAIRS}] x) => (float[rows, 1] y) {{
            scaled = MatMul(x, forth)
            levels = Round(scaled)
            y = Gemm(levels, back, offset)
        }}""")
    rotation = np.kron(np.eye(PAIRS), ROTATION)
    arrays = {
        "forth": rotation / STEP,
        "back": STEP * rotation @ W[:, None],
        "offset": [-W.sum() / 2],
    }
    proto.graph.initializer.extend(
        numpy_helper.from_array(np.float32(a), n) for n, a in arrays.items()
    )
    assert_exact(jrb.evaluate(jrb.from_onnx(proto, output="binary_logit"), THREAT, X, Y, **QUICK))


def test_an_opaque_codec_is_withheld_by_its_line():
    assert_withheld(
        jrb.evaluate(classifier(opaque), THREAT, X, Y, **QUICK), "test_coarse_steps.py:"
    )


def test_and_is_reportable_behind_a_copy_as_the_next_step_says():
    assert_exact(jrb.evaluate(classifier(jrb.bpda(opaque, codec)), THREAT, X, Y, **QUICK))


def test_jumps_withhold_even_where_the_identity_has_the_right_direction():
    report = jrb.evaluate(classifier(lambda x: opaque(x, EPS)), THREAT, X, Y, **QUICK)
    assert report.checks["surrogate"].evidence["cosine"] > 0.85
    assert_withheld(report, "jump")


def test_a_fine_quantiser_under_the_identity_is_reportable():
    def quantise(x):
        return jax.pure_callback(
            lambda x: np.round(128 * x) / 128, jax.ShapeDtypeStruct(x.shape, x.dtype), x
        )

    report = jrb.evaluate(classifier(jrb.bpda(quantise)), THREAT, X, Y, **QUICK)
    assert report.reportable
    assert report.checks["surrogate"].passed
    worst = np.round(128 * (X - EPS * np.sign(W) * (2 * Y[:, None] - 1))) / 128
    stands = (((worst - 0.5) @ W > 0) == Y) & report.examples.clean_correct
    assert report.counts.n_survivors == stands.sum()


@pytest.mark.parametrize("kind", ["NumPy", "PyTorch"])
def test_a_codec_behind_a_custom_backward_on_the_host_is_withheld(kind):
    if kind == "NumPy":
        model = jrb.from_numpy(
            lambda x: np.float32((codec(x, np.round) - 0.5) @ W),
            vjp=lambda x, pull: np.outer(pull, W),
            output="binary_logit",
        )
    else:
        torch = peer("torch")
        stage = jrb.bpda(lambda x: torch.from_numpy(np.float32(codec(x.numpy(), np.round))))
        model = jrb.from_torch(
            lambda x: (stage(x) - 0.5) @ torch.tensor(W), output="binary_logit", compile=False
        )
    report = jrb.evaluate(model, THREAT, X, Y, **QUICK)
    assert not report.reportable
    assert report.checks["surrogate" if kind == "PyTorch" else "gradient"].withholds


def test_a_search_model_without_the_stage_is_withheld():
    report = jrb.evaluate(
        classifier(codec), THREAT, X, Y, search_model=classifier(lambda x: x), **QUICK
    )
    assert_withheld(report, "the search model")


def test_one_with_the_models_own_decisions_passes_whatever_its_scores_are():
    params = np.stack([0 * W, W], 1), np.float32([0, -W.sum() / 2])
    plain = jrb.from_function(affine, params)
    votes = jrb.from_function(lambda x: 5 * jax.nn.one_hot(affine(params, x).argmax(1), 2))
    report = jrb.evaluate(votes, THREAT, X, Y, search_model=plain, **QUICK)
    assert report.checks["surrogate"].passed
    assert "the search model's outputs" in " ".join(str(report).split())


def test_measure_withholds_the_identity_and_reports_the_repair_that_it_names():
    model = classifier(codec)

    def measured(guide):
        return jrb.measure(model, THREAT, X, Y, search_model=guide, **QUICK).report(model)

    report = measured(jrb.repair(model, X))
    assert_withheld(report, "test_coarse_steps.py:")
    assert "threat=threat" in report.checks["surrogate"].next_step
    assert_exact(measured(jrb.repair(model, X, threat=THREAT)))


def test_a_model_with_its_own_gradient_has_no_such_check():
    report = jrb.evaluate(classifier(lambda x: x), THREAT, X, Y, **QUICK)
    assert report.reportable
    assert "surrogate" not in report.checks
