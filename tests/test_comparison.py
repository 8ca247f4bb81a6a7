"""Models by threats. The oracles are closed forms for linear models, SciPy and statsmodels."""

import csv
import io
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import matplotlib.figure
import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.contingency_tables import mcnemar
from statsmodels.stats.multitest import multipletests

import jaxrobust as jrb
from jaxrobust import statistics
from tests.models import KEY

SAVED = Path(__file__).parent / "saved/v1"
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(60, 6)).astype(np.float32)
TRUE_WEIGHTS = np.array([2, 1, 1, 0.5, 0.5, 0.5], np.float32)
Y = (X @ TRUE_WEIGHTS > 0).astype(np.int32)
WEIGHTS = {
    "exact": TRUE_WEIGHTS,
    "sparse": np.array([2, 0, 0, 0, 0, 0], np.float32),
    "flat": np.ones(6, np.float32),
}
THREATS = {"Linf 0.3": jrb.Linf(0.3, bounds=None), "L2 0.6": jrb.L2(0.6, bounds=None)}
PASSED = {"all": jrb.Check("all", jrb.Verdict.PASS, "FGSM is exact on a linear model.")}
FAILED = {"gradient": jrb.Check("gradient", jrb.Verdict.FAIL, "It is zero.")}
NAMES = [r"a_b & 5% {#1} $x$ ^~\ [*]", "=1+1", "<b>|`x`--y ε"]


def dot(weights, x):
    return x @ weights


def evaluated(weights, threat, y=Y, output="binary_logit", **options):
    model = jrb.from_function(dot, weights, output=output)
    options = {"attacks": [jrb.FGSM()], "checks": False, "key": KEY} | options
    report = jrb.evaluate(model, threat, X, y, **options)
    return replace(report, checks=PASSED)


def margins(name, threat):
    """How far each row's worst case lies on the right side."""
    w = WEIGHTS[name]
    reach = {"clean": 0, "Linf 0.3": 0.3 * np.abs(w).sum(), "L2 0.6": 0.6 * np.linalg.norm(w)}
    return (2 * Y - 1) * (X @ w) - (max(reach.values()) if threat == "union" else reach[threat])


def new_axes():
    return matplotlib.figure.Figure().subplots()


@pytest.fixture(scope="module")
def reports():
    return {name: [evaluated(w, t) for t in THREATS.values()] for name, w in WEIGHTS.items()}


@pytest.fixture(scope="module")
def table(reports):
    return jrb.compare(reports)


def test_each_cell_is_the_true_accuracy_with_its_exact_interval(table):
    assert [cell.threat for cell in table.cells] == ["clean", *THREATS, "union"] * 3
    for cell in table.cells:
        right = int(np.sum(margins(cell.model, cell.threat) > 0))
        assert cell.value == right / len(X)
        assert cell.interval == pytest.approx(stats.binomtest(right, len(X)).proportion_ci())


def test_the_union_is_each_rows_worst_case_and_not_the_lower_figure():
    left, right = np.arange(6) < 1, np.arange(6) >= 1
    thirds = np.arange(60)[:, None] % 2
    threats = [
        jrb.Linf(0.5, bounds=None, mask=jrb.PerRow(np.where(thirds == n, left, right)))
        for n in (0, 1)
    ]
    _, one, other, union = jrb.compare(a=[evaluated(TRUE_WEIGHTS, t) for t in threats]).cells
    assert (one.threat, other.threat) == ("Linf 0.5", "Linf 0.5 (2)")
    assert (
        union.value == np.mean(np.abs(X @ TRUE_WEIGHTS) > 0.5 * 3.5) < min(one.value, other.value)
    )


def test_the_p_values_are_mcnemars_with_holms_correction(table):
    assert len(table.tests) == 9
    expected = []
    for test in table.tests:
        a, b = (margins(name, test.threat) > 0 for name in (test.first, test.second))
        assert test.difference == pytest.approx(a.mean() - b.mean())
        expected.append(mcnemar([[0, np.sum(a & ~b)], [np.sum(b & ~a), 0]], exact=True).pvalue)
    assert [test.p_value for test in table.tests] == pytest.approx(expected)
    assert [test.p_holm for test in table.tests] == pytest.approx(
        multipletests(expected, method="holm")[1]
    )


def test_the_statistics_agree_with_scipy_and_statsmodels():
    values, p_values = RANDOM.gamma(2, size=20) - 1.5, [0.04, 0.001, 0.03, 0.03, 0.6]
    found = stats.ttest_1samp(values, 0)
    assert statistics.paired_t_test(values) == pytest.approx(found.pvalue)
    assert statistics.mean_interval(values) == pytest.approx(found.confidence_interval())
    assert statistics.holm(p_values) == pytest.approx(multipletests(p_values, method="holm")[1])
    assert statistics.sign_test(0, 0) == statistics.paired_t_test(np.zeros(5)) == 1
    assert statistics.holm([]) == []


def test_threats_are_matched_in_any_order_and_can_be_named(reports):
    a, b = reports["exact"], reports["flat"]
    named = jrb.compare(a=a, b={"round": b[1], "square": b[0]})
    assert [cell.threat for cell in named.cells[:4]] == ["clean", "square", "round", "union"]
    assert [cell.value for cell in named.cells] == [cell.value for cell in jrb.compare(a, b).cells]


@pytest.mark.parametrize(
    ("models", "message"),
    [
        (lambda a, b: [a[0]], "two or more"),
        (lambda a, b: [a, b[:1]], "model 2 has no report under L2 0.6"),
        (lambda a, b: [a[0], b[1]], "norm differs"),
        (lambda a, b: [[a[0], a[0]], b], "two reports under one threat"),
        (lambda a, b: [[a[0], b[1]], b], "different weights"),
        (lambda a, b: [a, [b[0], 0.5]], "model 2 has a float"),
        (lambda a, b: [{"union": a[0]}, b[0]], "another column"),
        (lambda a, b: [{"x": a[0]}, {"y": b[0]}], "both 'x' and 'y'"),
        (lambda a, b: [a[0], jrb.load(SAVED / "evaluation")], "different examples"),
        (lambda a, b: [a[0], jrb.load(SAVED / "query")], "one of query"),
    ],
)
def test_what_does_not_compare_is_refused(reports, models, message):
    with pytest.raises(jrb.InputError, match=message):
        jrb.compare(models(reports["exact"], reports["flat"]))


@pytest.mark.parametrize(
    ("fault", "missing"),
    [({"checks": FAILED}, "withheld"), ({"unfinished": "Time ran out."}, "unfinished")],
)
def test_nothing_in_any_export_depends_on_a_withheld_search(reports, fault, missing):
    def exports(examples):
        own = [replace(reports["flat"][0], examples=examples, **fault), reports["flat"][1]]
        compared = jrb.compare(reports | {"flat": own})
        gone = [(cell.model, cell.threat) for cell in compared.cells if cell.missing == missing]
        assert gone == [("flat", "Linf 0.3"), ("flat", "union")]
        assert len(compared.tests) == 5
        forms = str, type(compared).to_latex, type(compared).to_csv, type(compared).to_html
        return [form(compared) for form in forms], compared.gaps

    found = reports["flat"][0].examples
    texts, gaps = exports(found)
    assert all(missing in text for text in texts)
    assert (texts, gaps) == exports(replace(found, success=np.zeros_like(found.success)))


def test_the_frame_and_the_csv_hold_the_cells_and_the_tests(table):
    frame = table.to_frame(against="flat").set_index(["model", "threat"])
    assert frame["value"].tolist() == [cell.value for cell in table.cells]
    test = next(
        t for t in table.tests if (t.first, t.second, t.threat) == ("exact", "flat", "union")
    )
    assert frame.loc[("exact", "union"), "p_holm"] == test.p_holm
    assert frame.loc["flat", "p_holm"].isna().all()
    rows = list(csv.DictReader(io.StringIO(table.to_csv())))
    assert [float(row["high"]) for row in rows] == [cell.interval[1] for cell in table.cells]
    with pytest.raises(jrb.InputError, match="against is 'other'"):
        table.to_csv(against="other")


@pytest.fixture(scope="module")
def awkward(reports):
    named = [dict(zip(NAMES[:2], own, strict=True)) for own in reports.values()]
    return jrb.compare(dict(zip(NAMES, named, strict=True)))


def test_names_stay_text(awkward):
    rows = list(csv.DictReader(io.StringIO(awkward.to_csv())))
    assert {row["model"] for row in rows} == {NAMES[0], "'=1+1", NAMES[2]}
    assert not any(cell.startswith("=") for row in rows for cell in row.values())
    assert set(awkward.to_frame()["model"]) == set(NAMES)
    assert "<b>" not in awkward.to_html(title=NAMES[2]) + awkward.to_markdown()
    assert r"| &lt;b&gt;\|\`x\`--y ε |" in awkward.to_markdown()
    assert r"a\_b \& 5\% \{\#1\} \$x\$ \textasciicircum{}" in awkward.to_latex()
    assert r"\$x\$" in awkward.plot(new_axes()).get_legend().get_texts()[0].get_text()
    with pytest.raises(jrb.InputError, match="label"):
        awkward.to_latex(label="a}b")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="It needs LaTeX.")
@pytest.mark.parametrize("preamble", ["", r"\usepackage{booktabs}"])
def test_the_latex_compiles_with_booktabs_or_no_package(awkward, table, preamble, tmp_path):
    minimum, report = jrb.load(SAVED / "minimum"), jrb.load(SAVED / "defended")
    body = [awkward.to_latex(caption=NAMES[0], label="tab:a_b"), table.to_latex(against="flat")]
    body += [jrb.compare(minimum, minimum).to_latex(), report.to_latex(), report.methods("latex")]
    lines = [r"\documentclass{article}", preamble, r"\begin{document}", *body, r"\end{document}"]
    (tmp_path / "paper.tex").write_text("\n\n".join(lines), encoding="utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, errors="replace")
    assert done.returncode == 0, done.stdout


def test_a_union_report_gives_only_the_figures_that_it_measured(table):
    def union(name, **options):
        model = jrb.from_function(dot, WEIGHTS[name], output="binary_logit")
        options |= {"attacks": [jrb.FGSM()], "checks": False, "key": KEY}
        found = jrb.evaluate(model, list(THREATS.values()), X, Y, **options)
        parts = tuple(part and replace(part, checks=PASSED) for part in found.reports)
        return replace(found, checks=PASSED, reports=parts)

    compared = jrb.compare(exact=union("exact", each_in_full=True), sparse=union("sparse"))
    absent = replace(table.cells[6], value=None, interval=None, missing="not run in full")
    assert compared.cells == (*table.cells[:6], absent, table.cells[7])
    assert [test.threat for test in compared.tests] == ["Linf 0.3", "union"]
    assert "each_in_full=True" in str(compared)
    assert "2 threat models (Linf, eps 0.3" in compared.reports["sparse"].methods()


def test_metrics_are_compared_by_their_means_and_a_paired_t_test():
    def squared_error(outputs, y):
        return (outputs - y) ** 2

    y, goal = X @ TRUE_WEIGHTS + 0.1, jrb.Goal(squared_error, metric=squared_error)
    pair = {
        name: evaluated(WEIGHTS[name], THREATS["Linf 0.3"], y, "logits", goal=goal)
        for name in ("exact", "flat")
    }
    worst = [(np.abs(X @ WEIGHTS[name] - y) + 0.3 * WEIGHTS[name].sum()) ** 2 for name in pair]
    compared = jrb.compare(pair)
    assert [cell.value for cell in compared.cells[1::2]] == pytest.approx(np.mean(worst, 1), 1e-5)
    assert compared.cells[1].interval == pytest.approx(pair["exact"].metric.worst_interval)
    assert compared.tests[0].p_value == pytest.approx(stats.ttest_rel(*worst).pvalue, 1e-3)
    assert "Clean and worst-case squared error" in str(compared).replace("_", " ")


@pytest.mark.parametrize(
    ("kind", "headline"),
    [
        ("evaluation", "robust_accuracy"),
        ("minimum", "median_distance"),
        ("audit", "median_distance"),
        ("query", "success_rate"),
        ("transfer", "success_rate"),
        ("defended", "robust_accuracy"),
    ],
)
def test_a_cell_is_the_headline_of_a_released_report(kind, headline):
    report = replace(jrb.load(SAVED / kind), checks=PASSED)
    compared = jrb.compare(report, report)
    assert compared.cells[1].value == pytest.approx(getattr(report, headline))
    assert (compared.tests[0].difference, compared.tests[0].p_value) == (0, 1)
    assert "<img" in compared.to_html()


def test_curves_of_distances_share_axes_and_leave_out_a_withheld_one():
    report = jrb.load(SAVED / "minimum")
    axes = jrb.compare(a=report, b=replace(report, checks=FAILED)).plot_curves(new_axes())
    drawn, withheld = axes.get_lines()
    distances = np.sort(report.examples.distance)
    np.testing.assert_allclose(drawn.get_xdata(), [0, *distances])
    np.testing.assert_allclose(drawn.get_ydata(), np.linspace(100, 0, 9))
    assert (withheld.get_label(), len(withheld.get_xdata())) == ("b (withheld)", 0)


def test_curves_of_evaluations_and_of_sweeps(table):
    radii, models = (0.3, 0.1), ("exact", "flat")
    threats = [jrb.Linf(eps, bounds=None) for eps in radii]
    evaluations = {name: [evaluated(WEIGHTS[name], t) for t in threats] for name in models}
    sweeps = {
        name: jrb.sweep(
            jrb.FGSM(),
            {"eps": list(radii)},
            jrb.from_function(dot, WEIGHTS[name], output="binary_logit"),
            threats[0],
            X,
            Y,
            key=KEY,
        )
        for name in models
    }
    for given, whole in (evaluations, 100), (sweeps, len(X)):
        axes = jrb.compare(given).plot_curves(new_axes())
        for name, line in zip(models, axes.get_lines(), strict=True):
            reach = np.array([0, 0.1, 0.3]) * WEIGHTS[name].sum()
            expected = whole * np.mean(margins(name, "clean")[:, None] > reach, axis=0)
            np.testing.assert_allclose(line.get_ydata(), expected)
    assert "no checks were run" in axes.get_ylabel()
    with pytest.raises(jrb.InputError, match="more than one radius"):
        table.plot_curves(new_axes())


@pytest.mark.slow
def test_a_sweep_of_a_metric_is_drawn_as_its_mean():
    model, y = jrb.from_function(dot, TRUE_WEIGHTS), X @ TRUE_WEIGHTS + 0.1
    threat, options = THREATS["Linf 0.3"], {"goal": jrb.Regression(), "key": KEY}
    swept = jrb.sweep(jrb.FGSM(), {"eps": [0.3, 0.1]}, model, threat, X, y, **options)
    line, _ = jrb.compare(swept, swept).plot_curves(new_axes()).get_lines()
    expected = (0.1 + np.array([0, 0.1, 0.3]) * TRUE_WEIGHTS.sum()) ** 2
    np.testing.assert_allclose(line.get_ydata(), expected, rtol=1e-4)
