"""Saved reports open whole in every later version, and every format keeps text as text."""

import csv
import json
import os
import shutil
from dataclasses import asdict, replace
from html.parser import HTMLParser

import chex
import numpy as np
import pytest

import jaxrobust as jrb
from jaxrobust.reports import saved
from jaxrobust.reports.loading import KINDS
from tests import make_saved
from tests.make_saved import FOLDER, MODEL, THREAT, X, Y
from tests.models import KEY, boundary_distance, linear

STORED = sorted(FOLDER.glob("*/*"))
HOSTILE = "<script>a()</script> | *b* [c](d) \\input{e} 5% $f$ \x1b[2J\n# g"


def stored(name, version=1):
    return jrb.load(FOLDER / f"v{version}" / name)


def test_every_kind_is_kept_in_todays_version():
    assert {jrb.load(path).kind for path in (FOLDER / f"v{saved.VERSION}").iterdir()} == set(KINDS)


@pytest.mark.parametrize("path", STORED, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_stored_report_opens_is_saved_again_whole_and_shows_in_every_format(path, tmp_path):
    report = jrb.load(path)
    report.save(shutil.copytree(path, tmp_path, dirs_exist_ok=True))
    again = jrb.load(tmp_path)
    chex.assert_trees_all_equal(again.examples, report.examples)
    assert (again.checks, again.attacks, again.provenance) == (
        report.checks,
        report.attacks,
        report.provenance,
    )
    chex.assert_trees_all_equal(asdict(again.inputs), asdict(report.inputs))
    assert again.threat_model == report.threat_model
    assert again.details() == report.details()
    texts = str(again), again.details(), again.to_markdown(), again.to_latex(), again._repr_html_()
    assert all(report.verdict.split(".")[0] in text for text in texts)
    assert report.reportable or not any("%" in text for text in texts[:-1])
    assert len(again.to_csv().splitlines()) == 1 + len(X)


@pytest.mark.slow
@pytest.mark.parametrize("path", STORED, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_stored_report_makes_a_page(path):
    report = jrb.load(path)
    page = Page(report.to_html())
    assert all(check.finding in page.text for check in report.checks.values())
    assert page.text.count("distance") >= len(X)
    assert page.links


def test_what_the_first_format_lacks_has_its_default():
    report = stored("evaluation")
    assert (report.seconds, report.unfinished, report.metric) == (None, "", None)
    assert (report.inputs.context, report.inputs.limits) == (None, {})
    assert report.examples.prediction is None
    today = replace(report.threat_model, goal_settings={"kind": "Misclassify"})
    assert report.differences(replace(report, threat_model=today)) == []
    outside = {attempt.name for attempt in report.attacks if attempt.outside_threat}
    assert outside == {"ladder: huge budget", "check: twice the radius"}
    assert report.rebuild_goal().settings() == {"kind": "Misclassify"}
    np.testing.assert_array_equal(stored("withheld").rebuild_goal().targets, (Y + 1) % 3)


def test_a_context_limits_for_each_row_and_a_ready_goal_come_back():
    report = stored("metric", 2)
    chex.assert_trees_all_equal(report.inputs.context, make_saved.CONTEXT)
    threat = report.rebuild_threat()
    assert (threat.name, threat.per_row) == ("Linf", ("eps", "mask"))
    chex.assert_trees_all_equal(threat.split()[1], make_saved.OWN_LIMITS.split()[1])
    assert report.rebuild_goal().settings() == jrb.Regression().settings()
    assert jrb.verify(report, make_saved.SEQUENCE)
    with pytest.raises(jrb.InputError, match="limits="):
        report.threat_model.rebuild(report.inputs.mask)


def test_a_tables_levels_and_groups_come_back():
    threat, given = stored("table", 2).rebuild_threat(), make_saved.TABLE
    assert (threat.levels, threat.one_hot) == (given.levels, given.one_hot)
    chex.assert_trees_all_equal(threat, given)


def test_a_context_of_another_length_is_refused(tmp_path):
    report = stored("metric", 2)
    replace(report, inputs=replace(report.inputs, context=np.zeros(3))).save(tmp_path)
    with pytest.raises(jrb.InputError, match="its context"):
        jrb.load(tmp_path)


def test_the_time_the_cause_of_a_stop_and_the_names_are_saved(tmp_path):
    stopped = replace(stored("evaluation", 2), seconds=2.5, unfinished="Time ran out.")
    stopped.with_class_names(["a", "b", "c"]).save(tmp_path)
    again = jrb.load(tmp_path)
    assert (again.seconds, again.unfinished) == (2.5, "Time ran out.")
    assert (again.class_names, again.reportable) == (("a", "b", "c"), False)


def test_the_first_formats_numbers_are_the_true_ones():
    survives = boundary_distance(MODEL, X, Y, "Linf") > THREAT.eps
    assert stored("evaluation").robust_accuracy == survives.mean()
    assert stored("audit").success_rate == stored("transfer").success_rate == 1 - survives.mean()
    assert stored("minimum").threat_model.eps == np.inf
    assert stored("query").ledger.total.tolist() == [28, 5, 4, 10, 13, 5, 13, 9]
    assert stored("defended").obstacles[0].kind == "rounding"
    with pytest.raises(jrb.NotReportableError):
        _ = stored("withheld").target_success_rate


@pytest.mark.parametrize("name", ["evaluation", "withheld", "minimum", "query"])
def test_verify_passes_on_the_model_and_fails_on_another(name):
    assert jrb.verify(FOLDER / "v1" / name, MODEL).verdict == "pass"
    assert jrb.verify(stored(name), linear(3, (2, 2, 3), seed=1)[0]).verdict == "fail"


def test_verify_catches_an_example_beyond_the_budget():
    report = stored("evaluation")
    far = replace(report.examples, x_adv=X + 2 * (report.examples.x_adv - X))
    check = jrb.verify(replace(report, examples=far), MODEL)
    assert check.evidence["flips_lost"]


def test_a_custom_goals_labels_are_kept_and_later_changes_to_x_are_not(tmp_path):
    goal = jrb.Goal(
        lambda out, y: abs(out[:, 0] - y["mean"]), lambda out, y: abs(out[:, 0] - y["mean"]) > 0.1
    )
    x, y = X.copy(), {"mean": np.asarray(MODEL(X))[:, 0]}
    report = jrb.evaluate(MODEL, THREAT, x, y, key=KEY, goal=goal, attacks=jrb.PGD(), checks=False)
    x[:] = 0
    report.save(tmp_path)
    assert report.counts.n_flipped
    assert jrb.verify(tmp_path, MODEL, goal=goal)
    with pytest.raises(jrb.InputError, match="goal="):
        jrb.verify(tmp_path, MODEL)


def edit(change):
    def apply(folder):
        body = json.loads((folder / "report.json").read_text())
        change(body)
        (folder / "report.json").write_text(json.dumps(body))

    return apply


def resealed(change):
    return edit(
        lambda body: (change(body), body.pop("sha256"), body.update(sha256=saved._checksum(body)))
    )


def arrays(folder):
    return next(folder.glob("*.safetensors"))


DAMAGE = {
    "edited verdict": (edit(lambda body: body["report"].update(checks={})), "edited"),
    "missing field": (resealed(lambda body: body["report"].pop("cost")), "damaged"),
    "newer": (edit(lambda body: body.update(version=saved.VERSION + 1)), "newer"),
    "another path": (resealed(lambda body: body["arrays"].update(file="../x")), "missing"),
    "wrong type": (resealed(lambda body: body["report"].update(cost="free")), "damaged"),
    "cut JSON": (lambda folder: os.truncate(folder / "report.json", 99), "damaged"),
    "deep JSON": (lambda folder: (folder / "report.json").write_text("[" * 10**5), "damaged"),
    "huge JSON": (lambda folder: os.truncate(folder / "report.json", 1 << 27), "too large"),
    "cut arrays": (lambda folder: os.truncate(arrays(folder), 99), "damaged"),
    "changed arrays": (
        lambda folder: arrays(folder).write_bytes(arrays(folder).read_bytes()[::-1]),
        "damaged",
    ),
    "no arrays": (lambda folder: arrays(folder).unlink(), "missing"),
    "only a run": (
        lambda folder: (folder / "report.json").rename(folder / "run.json"),
        "stopped before it had a report",
    ),
    "no report": (lambda folder: (folder / "report.json").unlink(), "not a saved report"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_or_newer_report_is_refused(name, tmp_path):
    damage, message = DAMAGE[name]
    damage(folder := shutil.copytree(FOLDER / "v1/withheld", tmp_path / "report"))
    with pytest.raises(jrb.InputError, match=message):
        jrb.load(folder)


def test_whoever_can_read_a_new_file_can_read_a_whole_report(tmp_path):
    (tmp_path / "ordinary").touch()
    jrb.load(STORED[0]).save(tmp_path)
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


def test_arrays_over_the_limit_are_refused():
    with pytest.raises(jrb.InputError, match="max_bytes"):
        jrb.load(STORED[0], max_bytes=100)


def test_a_save_that_fails_leaves_the_old_report(tmp_path, monkeypatch):
    stored("evaluation").save(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr("pathlib.Path.write_bytes", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            stored("query").save(tmp_path, overwrite=True)
    assert jrb.load(tmp_path).kind == "evaluation"
    stored("sweep").save(tmp_path, overwrite=True)
    assert len(list(tmp_path.glob("[!.]*"))) == 2


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_users_names_stay_text_in_every_format():
    report = stored("query")
    report = replace(report, interface=replace(report.interface, version=HOSTILE))
    page = Page(report.to_html(title=HOSTILE, class_names=[HOSTILE] * 3))
    assert (
        "script"
        not in page.tags | Page(report.to_markdown()).tags | Page(report._repr_html_()).tags
    )
    assert page.text.count("<script>a()</script>") == 3 + len(X)
    assert all(link.startswith("data:image/png") for link in page.links)
    assert len(page.links) == 1 + 3 * len(X)
    assert r"\| \*b\* \[c\](d)" in report.to_markdown()
    assert r"\textbackslash{}input\{e\} 5\% \$f\$" in report.to_latex()
    assert not any(
        "\x1b" in text or "\n# g" in text for text in (str(report), report.to_markdown())
    )
    rows = csv.DictReader(report.to_csv(class_names=["=1+1", " @a", "-b"]).splitlines())
    assert {row["label"][0] for row in rows} == {"'"}
