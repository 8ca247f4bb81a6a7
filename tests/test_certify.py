"""`certify` against a solver, on each kind of model, and as a part of `evaluate`."""

import csv
import io
import itertools
from dataclasses import replace

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import jaxrobust as jrb
from jaxrobust import cli
from jaxrobust.certificates import proof, rows
from tests import onnx_models

KEY = jax.random.key(0)


def dense(layers, x):
    for weight, bias in layers[:-1]:
        x = jax.nn.relu(x @ weight + bias)
    return x @ layers[-1][0] + layers[-1][1]


def case(seed, sizes, count=24):
    rng = np.random.default_rng(seed)
    layers = [
        (np.float32(rng.normal(size=shape)), np.float32(rng.normal(size=shape[1]) / 4))
        for shape in itertools.pairwise(sizes)
    ]
    x = rng.uniform(-1, 1, (count, sizes[0])).astype(np.float32)
    return layers, x, np.asarray(dense(layers, x).argmax(1))


def true_margin(layers, x, label, eps):
    """By a mixed-integer program over the inputs, each hidden unit, and whether that is on."""
    hidden = sum(len(bias) for _, bias in layers[:-1])
    variables = np.eye(len(x) + 2 * hidden)
    last, start, constraints = variables[: len(x)], len(x), []
    most = np.abs(np.float64(x)) + eps
    for weight, bias in layers[:-1]:
        most = most @ np.abs(weight) + np.abs(bias)
        unit, on = (variables[at : at + len(bias)] for at in (start, start + hidden))
        excess, big = unit - weight.T @ last, most[:, None] * on
        constraints += [(excess, bias, np.inf), (excess + big, -np.inf, bias + most)]
        constraints += [(unit - big, -np.inf, 0)]
        last, start = unit, start + len(bias)
    low = np.r_[x - eps, np.zeros(2 * hidden)]
    high = np.r_[x + eps, np.full(hidden, np.inf), np.ones(hidden)]
    options = {"integrality": np.arange(len(low)) >= start, "constraints": constraints}
    weight, bias = layers[-1]
    lead = (weight[:, label] - weight[:, 1 - label]) @ last
    least = scipy.optimize.milp(lead, bounds=(low, high), **options).fun
    return least + bias[label] - bias[1 - label]


@pytest.mark.parametrize(("inputs", "eps"), [(12, 0.1), (2, 0.4)])
def test_no_margin_is_above_a_solvers_and_each_method_adds_rows(inputs, eps):
    margins, methods, truths = [], [], []
    for seed in range(3):
        layers, x, y = case(seed, (inputs, 8, 8, 2))
        found = jrb.certify(jrb.from_function(dense, layers), jrb.Linf(eps, None), x, y)
        margins += list(found.margin)
        methods += list(found.method[found.certified])
        truths += [true_margin(layers, *row, eps) for row in zip(x, y, strict=True)]
    margins, truths = np.array(margins), np.array(truths)
    assert (truths < 0).any()
    assert (margins <= truths).all()
    assert set(methods) == ({1, 2, 3, 4} if inputs == 2 else {1, 2, 3})
    assert inputs > 2 or (margins[truths > 0.01] > 0).all()


def test_splitting_keeps_to_a_ball():
    """The margin is 1.5 less the L1 distance. The box around the ball holds distances of 2."""
    model = jrb.from_function(
        lambda x: 1.5 - (jax.nn.relu(x) + jax.nn.relu(-x)).sum(1), output="binary_logit"
    )
    threat = jrb.L2(jrb.PerRow([1.0, 1.07]), None)
    found = jrb.certify(model, threat, np.zeros((2, 2)), [1, 1])
    assert found.certified.tolist() == [True, False]
    assert found.method.tolist() == [4, 4]


def test_a_tie_a_wrong_row_and_a_nan_are_not_certified():
    model = jrb.from_function(lambda x, scale: x * scale)
    x = np.float32([[0.75, 0.25], [0.25, 0.75], [0.25, 1], [0.25, 1], [0.25, 1]])
    scale = np.float32([[1], [1], [1], [1], [np.nan]])
    found = jrb.certify(model, jrb.Linf(0.25), x, [0, 1, 1, 0, 1], context=scale)
    assert found.certified.tolist() == [False, False, True, False, False]
    assert repr(found) == "1 of 5 rows are certified: 1 by intervals."


def test_a_margin_that_only_rounding_undoes_is_not_certified():
    model = jrb.from_function(lambda x, big: (x + big - big)[:, 0] - 0.45, output="binary_logit")
    big, x = np.float32([[2**23], [0]]), np.float32([[0.55], [0.55]])
    assert (np.float32(0.48) + big[0] - big[0]) < 0.45
    found = jrb.certify(model, jrb.Linf(0.07), x, [1, 1], context=big)
    assert found.certified.tolist() == [False, True]


def test_a_model_that_mixes_rows_is_refused():
    model = jrb.from_function(lambda x: x - x.mean(0) + np.float32([1, 0]))
    with pytest.raises(jrb.InputError, match="mixes the rows"):
        jrb.certify(model, jrb.Linf(0.1), np.float32([[0.9, 0], [0, 0.5]]), [0, 0])


def test_it_gives_up_after_a_few_rows_where_no_bound_is_informative(monkeypatch):
    monkeypatch.setattr(proof, "MOST_WORK", 0)
    layers, x, y = case(0, (12, 64, 64, 64, 2))
    found = jrb.certify(jrb.from_function(dense, layers), jrb.Linf(0.5, None), x, y)
    assert found.method.tolist().count(1) == np.count_nonzero(found.method) == 8
    assert all(words in found.note for words in ("No bound", "too large", "certify_smoothed"))


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=True)(nn.Conv(2, (3, 3), 2)(x))
        return nn.Dense(4)(nn.avg_pool(nn.relu(x), (2, 2)).mean((1, 2)))


def in_torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    layers = torch.nn
    module = layers.Sequential(
        *(layers.Conv2d(3, 2, 3, 2, 1), layers.BatchNorm2d(2), layers.ELU(), layers.MaxPool2d(2)),
        *(layers.Flatten(), layers.Linear(8, 4)),
    )
    return jrb.from_torch(module.eval(), mean=0.5, std=0.25)


MODELS = {
    "torch": in_torch,
    "onnx": lambda: jrb.from_onnx(onnx_models.convnet("LeakyRelu", batch=2)),
    "linen": lambda: jrb.from_linen(Linen(), Linen().init(KEY, onnx_models.IMAGES)),
    "equinox": lambda: jrb.from_equinox(
        eqx.nn.Sequential([eqx.nn.Lambda(jnp.ravel), eqx.nn.MLP(192, 4, 8, 1, key=KEY)])
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_each_kind_of_model_is_bounded_as_it_is_given(name):
    model, x = MODELS[name](), onnx_models.IMAGES[:4]
    lower, upper = jrb.output_bounds(model, jrb.Linf(0.01), x, method="interval")
    for seed in range(4):
        corner = np.random.default_rng(seed).choice(np.float32([-0.01, 0.01]), x.shape)
        outputs = (model.original or model)(np.clip(x + corner, 0, 1))
        assert np.all((lower <= outputs) & (outputs <= upper))
    assert jrb.certify(model, jrb.Linf(1e-6), x, outputs.argmax(1)).certified.any()


LAYERS, X, Y = case(0, (12, 8, 8, 2))
MODEL, THREAT = jrb.from_function(dense, LAYERS), jrb.Linf(0.2, None)


def evaluated(model=MODEL, threat=THREAT, **options):
    options = {"key": KEY, "preset": "quick", "certify": True} | options
    return jrb.evaluate(model, threat, X, Y, **options)


@pytest.fixture(scope="module")
def report():
    return evaluated()


@pytest.mark.integration
def test_the_bracket_is_in_every_form_of_the_report(report, tmp_path):
    certified = jrb.certify(MODEL, THREAT, X, Y).certified
    assert 0 < certified.mean() == report.certified_accuracy < report.robust_accuracy
    report.save(tmp_path)
    again = jrb.load(tmp_path)
    share = f"{100 * certified.mean():.2f}"
    for text in (str(again), again.details(), again.to_markdown(), again.to_latex()):
        assert text.count(share) == 2
    assert f"{certified.sum()} of 24 ({share}%) rows" in again.to_html()
    assert "bound propagation" in again.methods()
    column = [row["certified"] for row in csv.DictReader(io.StringIO(again.to_csv()))]
    assert column == [str(int(flag)) for flag in certified]

    comparison = jrb.compare(ours=again, other=replace(report, certificates=None))
    for text in (str(comparison), comparison.to_latex()):
        assert text.count(f"certified {100 * certified.mean():.1f}") == 1
    assert comparison.to_frame()["certified"].dropna().tolist() == [certified.mean()]
    with pytest.raises(jrb.NotReportableError, match="certify=True"):
        _ = comparison.reports["other"].certified_accuracy


@pytest.mark.integration
def test_where_the_ends_meet_the_figure_is_called_exact():
    report = evaluated(threat=jrb.Linf(0.01, None))
    assert report.certified_accuracy == report.robust_accuracy
    assert "it is exact" in " ".join(str(report).split())


@pytest.mark.integration
def test_a_row_that_is_certified_and_flipped_stops_the_report(report, monkeypatch):
    monkeypatch.setattr(rows, "prove", lambda *a, **k: proof.prove(*a, **k)._replace(margin=1.0))
    flipped = np.flatnonzero(report.examples.success).tolist()
    with pytest.raises(jrb.NotReportableError, match="both certified") as caught:
        evaluated()
    assert str(flipped) in str(caught.value)


@pytest.mark.integration
def test_a_model_that_cannot_be_bounded_keeps_its_attack():
    model = jrb.from_function(lambda x: dense(LAYERS, jnp.sin(x)))
    report = evaluated(model, attacks=jrb.PGD(5), preset="standard", checks=False)
    assert report.counts.n_flipped
    assert report.certified_accuracy == 0
    assert "no rule to bound 'sin' at test_certify.py" in " ".join(str(report).split())


@pytest.mark.integration
def test_a_folder_gains_certificates_and_goes_on_after_a_time_limit(report, tmp_path):
    assert evaluated(folder=tmp_path, certify=False).certificates is None
    stopped = evaluated(folder=tmp_path, time_limit=0)
    assert stopped.certificates.out_of_time
    assert "The time limit ran out" in stopped.certificates.note
    assert evaluated(folder=tmp_path).cost == stopped.cost
    assert jrb.load(tmp_path).certified_accuracy == report.certified_accuracy


@pytest.mark.integration
def test_a_union_certifies_the_rows_that_every_threat_does(report):
    other = jrb.Linf(3.0, None, mask=np.arange(12) == 11)
    union = evaluated(threat=[THREAT, other], checks=False)
    both = report.certificates.certified & jrb.certify(MODEL, other, X, Y).certified
    assert 0 < both.sum() < report.certificates.certified.sum()
    np.testing.assert_array_equal(union.certificates.certified, both)


@pytest.mark.integration
def test_the_command_certifies_too(report, tmp_path, capsys):
    np.savez(tmp_path / "data.npz", x=X, y=Y)
    (tmp_path / "model.py").write_text("from tests.test_certify import MODEL")
    files = f"{tmp_path / 'model.py'}:MODEL", str(tmp_path / "data.npz")
    cli.main(["evaluate", *files, "--eps=0.2", "--unbounded", "--preset=quick", "--certify"])
    assert f"Certified   {report.certificates.certified.sum()} of 24" in capsys.readouterr().out


@pytest.mark.parametrize("options", [{"goal": jrb.Targeted(0)}, {"detector": lambda x: x[:, 0]}])
def test_another_goal_is_refused_before_any_attack(options):
    with pytest.raises(jrb.InputError, match="output_bounds"):
        evaluated(**options)
