"""The methods paragraph says what a report records, and no more."""

from dataclasses import replace
from pathlib import Path

import pytest

import jaxrobust as jrb

SAVED = Path(__file__).parent / "saved/v1"


@pytest.fixture(scope="module")
def report():
    return jrb.load(SAVED / "evaluation")


def test_it_has_the_threat_the_attacks_the_budgets_the_checks_and_the_versions(report):
    text = report.methods()
    facts = "8 examples", "Linf, eps 0.03, bounds [0, 1]", "1 to 200 steps", "Square (1,000 queries"
    assert [fact for fact in facts if fact not in text] == []
    assert "jaxrobust 0.1.0.dev0, jax 0.10.2" in text
    passed, skipped = text.split("These checks were not run")
    assert "finite differences" in passed
    assert "binarization" in skipped


def test_an_attack_outside_the_threat_is_not_counted(report):
    marked = [replace(a, outside_threat=a.attack == "Square") for a in report.attacks]
    assert "Square" not in replace(report, attacks=tuple(marked)).methods()


def test_a_withheld_or_unfinished_report_says_so(report):
    failed = {"my_check": jrb.Check("my_check", jrb.Verdict.FAIL, "It is zero.")}
    withheld = replace(report, checks=failed)
    assert "These checks failed: my_check. The result is therefore withheld" in withheld.methods()
    assert r"my\_check" in withheld.methods("latex")
    unfinished = replace(report, unfinished="Time ran out.").methods()
    assert "Time ran out. The result is therefore withheld" in unfinished
    assert "withheld" not in report.methods()


@pytest.mark.parametrize("folder", sorted(SAVED.iterdir()), ids=lambda path: path.name)
def test_every_kind_of_report_writes_one_paragraph(folder):
    text = jrb.load(folder).methods()
    assert text.startswith("We ")
    assert not {"\n", "%"} & set(text)
    assert ".." not in text


def test_an_unknown_form_is_refused(report):
    with pytest.raises(jrb.InputError, match="form must be one of"):
        report.methods("word")
