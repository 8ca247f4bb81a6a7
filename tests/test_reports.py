"""What a report prints, tabulates and draws. It is read from saved ones, so nothing is compiled."""

import csv
from dataclasses import replace

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

import jaxrobust as jrb
from jaxrobust.arrays import take_rows
from jaxrobust.checks.check import Check, Verdict
from jaxrobust.reports import gallery
from jaxrobust.reports.document import Document, Table, duration
from jaxrobust.reports.parts import ThreatModel
from jaxrobust.reports.plots import plot_margins
from jaxrobust.reports.screen import one_screen
from tests.make_saved import MODEL, RADII, X, Y
from tests.test_saved import HOSTILE, STORED, Page, stored

FAILED = Check("gradient", Verdict.FAIL, "The gradient is zero.", "Wrap the step.")
LATER = Check("black_box", Verdict.FAIL, "Square did better.", "Try harder.")
NOT_RUN = Check("radius", Verdict.SKIPPED, "There was no time.", "Wait.")


def today(name):
    return stored(name, 2)


def with_checks(report, *checks):
    return replace(report, checks={**report.checks, **{check.name: check for check in checks}})


def half_flipped():
    return today("union").reports[0]


def words(text):
    return " ".join(str(text).split())


def fits(text):
    lines = text.splitlines()
    return len(lines) <= 24 and max(map(len, lines)) <= 100


def axes():
    return Figure().subplots()


@pytest.mark.parametrize("path", STORED, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_every_report_fits_one_screen_uncut(path):
    text = str(jrb.load(path))
    assert fits(text)
    assert " ..." not in text
    assert text.splitlines()[-1].startswith("More")


def test_long_words_of_the_user_are_cut_to_the_screen_but_the_next_step_is_kept():
    step = "Do this. " * 30
    report = with_checks(today("defended"), Check("gradient", Verdict.FAIL, "x" * 5000, step))
    report = replace(report, threat_model=replace(report.threat_model, goal="a goal " * 500))
    assert fits(str(report))
    assert step.strip() in words(report)
    assert "x" * 5000 in report.details()


def test_a_summary_with_too_many_fields_or_rows_still_fits():
    fields = [(f"Threat {number}", "words") for number in range(40)]
    table = Table("Wide", ["a"], [["b" * 300]] * 40)
    text = one_screen(Document("", [*fields, ("More", "here")], tables=[table]))
    assert fits(text)
    assert (text.split()[:2], text.split()[-2:]) == (["Threat", "0"], ["More", "here"])


def test_the_screen_has_the_figure_the_reasons_the_threat_and_the_time():
    report = replace(half_flipped(), seconds=754.0)
    text = words(report)
    low, high = report.interval
    assert f"accuracy {report.robust_accuracy:.2%} (95% interval {low:.2%} to {high:.2%})" in text
    assert f"{sum(map(bool, report.checks.values()))} checks passed" in text
    for part in ("a black-box attack does no better", "Linf, eps 0.012", "12 min 34 s"):
        assert part in text
    assert report.checks["model"].finding not in text
    details = words(report.details())
    assert all(attempt.name in details for attempt in report.attacks)
    assert all(words(check.finding) in details for check in report.checks.values())


def test_with_no_survivor_the_figure_is_called_exact():
    said = "no stronger attack could change the figure"
    assert today("evaluation").robust_accuracy == 0
    assert said in words(today("evaluation"))
    assert "may lower" not in words(today("evaluation"))
    others = half_flipped(), today("minimum"), today("query"), today("metric"), today("defended")
    assert not any(said in words(report) for report in others)


@pytest.mark.parametrize("name", ["table", "union"])
@pytest.mark.parametrize("verdict", [Verdict.SKIPPED, Verdict.INCONCLUSIVE])
def test_a_check_that_did_not_pass_is_never_given_as_a_reason(name, verdict):
    report, reason = today(name), "a black-box attack does no better"
    assert reason in words(report)
    last = [key for key in report.checks if key.startswith("black_box")][-1]
    text = words(with_checks(report, Check(last, verdict, "", required=False)))
    assert text.startswith("Verdict REPORTABLE")
    assert reason not in text
    assert "'black_box'" in text


def test_a_withheld_report_gives_its_first_failure_and_one_next_step():
    text = words(with_checks(today("evaluation"), FAILED, LATER, NOT_RUN))
    assert (
        "'gradient' and 'black_box' failed. Why The gradient is zero. Next Wrap the step." in text
    )
    assert not any(part in text for part in (LATER.next_step, NOT_RUN.next_step, "%"))


def test_an_unfinished_run_is_withheld_and_told_to_go_on_unless_a_check_has_failed():
    report = replace(with_checks(half_flipped(), NOT_RUN), unfinished="Time ran out.")
    assert not replace(today("evaluation"), unfinished="Time ran out.").reportable
    with pytest.raises(jrb.NotReportableError, match="Time ran out"):
        _ = report.robust_accuracy
    assert "Time ran out. Next Run it again" in words(report)
    assert f"{report.counts.n_survivors} not flipped so far" in words(report)
    assert "Next Wrap the step." in words(with_checks(report, FAILED))


def test_a_withheld_accuracy_is_in_no_format_plot_or_class():
    report = replace(half_flipped(), checks={"gradient": FAILED})
    page = Page(report.to_html()).text.split("</style>")[-1]
    assert "%" not in page[page.index("WITHHELD") :]
    assert not any("%" in text for text in (report.details(), report.to_latex(), report.to_csv()))
    assert {(c.robust_accuracy, c.interval) for c in report.per_class.values()} == {(None, None)}
    drawn = report.plot(axes())
    assert drawn.lines[0].get_ydata()[0] == report.counts.n_eligible
    assert "%" not in drawn.get_ylabel() + report.plot_classes(axes()).get_xlabel()


def test_runs_outside_the_threat_are_marked_and_not_plotted():
    report = stored("evaluation")
    marked = [
        line.split(" [")[0].strip() for line in report.details().splitlines() if "[out" in line
    ]
    assert marked == ["ladder: huge budget", "check: twice the radius"]
    inside = [attempt for attempt in report.attacks if attempt.name not in marked]
    passes, accuracy = report.plot(axes()).lines[0].get_data()
    assert passes[-1] == sum(attempt.cost.passes for attempt in inside) / len(X)
    assert (accuracy[0], accuracy[-1]) == (
        100 * report.clean_accuracy,
        100 * report.robust_accuracy,
    )


def test_the_csv_and_the_captions_give_the_models_own_predictions():
    report, names = half_flipped(), np.array(["cat", "dog", "fox"])
    clean, attacked = (names[np.argmax(MODEL(x), 1)] for x in (X, report.examples.x_adv))
    assert 0 < np.sum(clean != attacked) < len(X)
    rows = list(csv.DictReader(report.to_csv(class_names=names).splitlines()))
    assert [row["clean_prediction"] for row in rows] == list(clean)
    assert [row["adversarial_prediction"] for row in rows] == list(attacked)
    text = Page(report.to_html(class_names=dict(enumerate(names)))).text
    for row, (label, a, b) in enumerate(zip(names[Y], clean, attacked, strict=True)):
        assert f"Row {row}, label {label}. Predicted {a} when clean, and {b} under attack" in text


@pytest.mark.parametrize("names", ["abc", {"a": 0, "b": 1, "c": 2}, {"a", "b", "c"}, ["a", "b"], 3])
def test_class_names_that_do_not_fit_are_refused(names):
    with pytest.raises(jrb.InputError, match="class_names"):
        today("evaluation").with_class_names(names)


@pytest.mark.parametrize("report", [half_flipped, lambda: today("defended")])
def test_the_classes_add_up_to_the_whole(report):
    report = report()
    classes = report.per_class
    assert {k: c.counts.n_evaluated for k, c in classes.items()} == dict(enumerate(np.bincount(Y)))
    for figure in ("clean_accuracy", "robust_accuracy"):
        total = sum(getattr(c, figure) * c.counts.n_evaluated for c in classes.values())
        assert total / len(Y) == pytest.approx(getattr(report, figure))


def test_a_class_has_its_own_interval_and_its_commonest_mistake():
    report = half_flipped()
    for label, figures in report.per_class.items():
        flipped = report.examples.success[label == Y]
        exact = stats.binomtest(int(np.sum(~flipped)), len(flipped)).proportion_ci()
        assert figures.interval == pytest.approx(tuple(exact))
        mistakes = np.bincount(report.examples.prediction[label == Y][flipped], minlength=3)
        assert mistakes.max() == (mistakes[figures.mistaken_for] if flipped.any() else 0)
    low, high = (pick(c.robust_accuracy for c in report.per_class.values()) for pick in (min, max))
    assert f"from {low:.1%} (class" in words(report)
    assert f"to {high:.1%} (class" in words(report)


def test_of_many_classes_the_weakest_are_shown():
    report = half_flipped()
    rows = np.arange(40) % len(X)
    many = replace(
        report,
        examples=take_rows(report.examples, rows),
        inputs=replace(report.inputs, x=X[rows], y=np.arange(40), row_ids=np.arange(40)),
    )
    table = many.document().tables[0]
    assert table.title == "The weakest 20 of 40 classes"
    assert sum(row[3] for row in table.rows) == min(20, many.counts.n_flipped)


def test_the_margins_plot_has_the_flipped_rows_below_zero():
    report = half_flipped()
    clean, attacked = plot_margins(axes(), report.examples).containers

    def below(bars):
        return sum(bar.get_height() for bar in bars if bar.get_center()[0] < 0)

    assert (below(clean), below(attacked)) == (0, report.counts.n_flipped)
    assert sum(bar.get_height() for bar in attacked) == report.counts.n_eligible


class TestAMetric:
    def test_it_is_the_headline_with_intervals(self):
        report, worst = today("metric"), (0.1 + RADII.astype(float)) ** 2
        metric = report.metric
        assert (metric.clean, metric.worst) == pytest.approx((0.01, worst.mean()), rel=1e-4)
        expected = stats.t.interval(0.95, len(X) - 1, worst.mean(), stats.sem(worst))
        assert metric.worst_interval == report.interval == pytest.approx(expected, rel=1e-4)
        assert f"Result Worst-case squared error {metric.worst:.4g} (95%" in words(report)
        rows = list(csv.DictReader(report.to_csv().splitlines()))
        assert [float(row["adversarial_metric"]) for row in rows] == pytest.approx(worst, rel=1e-4)

    def test_without_a_success_rule_there_is_no_accuracy(self):
        report = today("metric")
        for name in ("clean_accuracy", "robust_accuracy"):
            with pytest.raises(jrb.NotReportableError, match=r"report\.metric"):
                getattr(report, name)
        assert report.per_class == {}
        text = str(report) + report.to_csv().splitlines()[0]
        assert not any(word in text for word in ("ccuracy", "correct", "flip", "success"))

    def test_with_a_success_rule_there_are_both(self):
        report = today("metric")
        both = replace(report, threat_model=replace(report.threat_model, has_success=True))
        assert words(both).index("Worst-case squared") < words(both).index("Robust accuracy")
        assert both.interval[1] == 1

    def test_it_is_withheld_in_every_format(self):
        shown = f"{today('metric').metric.worst:.4g}"
        report = replace(today("metric"), checks={"gradient": FAILED})
        for name in ("metric", "interval"):
            with pytest.raises(jrb.NotReportableError, match="Wrap the step"):
                getattr(report, name)
        texts = str(report), report.details(), report.to_latex(), report._repr_html_()
        assert shown in today("metric").details()
        assert not any(shown in text for text in texts)

    @pytest.mark.parametrize(("missing", "said"), [(3, "NaN on 3 more"), (8, "undefined")])
    def test_rows_where_it_is_nan_are_left_out_of_both_means(self, missing, said):
        report = today("metric")
        clean = np.where(np.arange(8) < missing, np.nan, report.examples.clean_metric)
        report = replace(report, examples=replace(report.examples, clean_metric=clean))
        assert report.metric.n_rows == 8 - missing
        assert missing == 8 or report.metric.worst == pytest.approx(
            report.examples.metric[3:].mean()
        )
        assert said in words(report)


@pytest.mark.parametrize(
    ("threat", "said"),
    [
        (jrb.Linf(8 / 255), "Linf, eps 0.03137 (8/255), bounds [0, 1]"),
        (jrb.Linf(0.2, levels=256), "Linf, eps 0.2, bounds [0, 1], 256 allowed values a feature"),
        (jrb.L2(jrb.PerRow([0.5, 2]), None), "L2, eps 0.5 to 2 by row, no bounds"),
        (
            jrb.L1(1, (jrb.PerRow([-1, 0]), 1), jrb.PerRow([[[1], [0]], [[1], [1]]])),
            "L1, eps 1, bounds [-1 to 0 by row, 1], features that may change: 3 to 6 by row",
        ),
        (
            jrb.L0(1, levels=[[0, 0, 0], [2, 5, 0]], one_hot=[[0, 1, 2]]),
            "L0, eps 1, bounds [0, 1], 2 to 5 allowed values a feature where it is discrete, "
            "1 one-hot group",
        ),
    ],
)
def test_a_threat_in_words(threat, said):
    assert ThreatModel.of(threat, (2, 3), goal="", knowledge="", budget="").describe() == said


@pytest.mark.parametrize(
    ("seconds", "said"),
    [(0.44, "0.4 s"), (59.6, "60 s"), (119.7, "2 min 0 s"), (7190, "2 h 0 min")],
)
def test_a_duration(seconds, said):
    assert duration(seconds) == said


@pytest.mark.parametrize(
    ("shape", "bounds", "form"),
    [
        ((3, 9, 12), None, "images"),
        ((9, 12, 1), (0, 1), "images"),
        ((28, 28), (0, 255), "images"),
        ((64,), (0, 1), "images"),
        ((64,), None, "table"),
        ((9,), (0, 1), "table"),
        ((), (0, 1), "table"),
        ((1000,), (-1, 1), "plot"),
        ((2, 300), (0, 1), "plot"),
        ((16, 24), None, "plot"),
    ],
)
def test_an_example_is_shown_by_its_shape(shape, bounds, form):
    report, x = today("evaluation"), np.full(shape, 0.5)
    outcome = replace(take_rows(report.examples, 0), x_adv=x + 0.25)
    threat = replace(report.threat_model, bounds=bounds)
    shown = gallery.exhibit(gallery.Row(0, x, None, outcome), threat, int, None)
    assert [name for name in ("images", "plot", "table") if getattr(shown, name)] == [form]


def test_a_table_shows_the_columns_that_changed_under_the_users_names():
    report, names = today("table"), [f"{HOSTILE}:{column}" for column in range(4)]
    named = report.with_class_names([HOSTILE, "\N{CJK UNIFIED IDEOGRAPH-732B}"])
    page = Page(named.to_html(feature_names=iter(names)))
    assert "script" not in page.tags | Page(named._repr_html_()).tags
    changed = np.sum(report.examples.x_adv != report.inputs.x, axis=0)
    assert changed.any()
    assert [page.text.count(f"# g:{column}") for column in range(4)] == changed.tolist()
    assert "\x1b" not in str(named) + named.details()
    with pytest.raises(jrb.InputError, match="feature_names has 3 names, but a row has 4"):
        report.to_html(feature_names=names[:3])
