"""A report's methods paragraph. It says what was done, and leaves the figures to the table."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from jaxrobust.checks.check import Check, Verdict
from jaxrobust.core.records import Attempt
from jaxrobust.errors import InputError
from jaxrobust.reports import markup
from jaxrobust.reports.attempts import method
from jaxrobust.reports.document import printable

if TYPE_CHECKING:
    from jaxrobust.reports.report import Report

_FORMS: dict[str, Callable[[str], str]] = {
    "text": printable,
    "markdown": markup.markdown_text,
    "latex": markup.latex_text,
}
_PRESET, _NAMED_PRESET = re.compile(r"the (\w+) preset"), r"jaxrobust's \1 preset"
_VERBS = {
    "minimum_perturbation": "searched for the smallest adversarial perturbation of",
    "audit": "verified given adversarial examples for",
    "sweep": "compared settings of an attack on",
}
_CHECKS = {
    "model": "finite outputs that depend on the input",
    "gradient": "the gradient against finite differences",
    "fast_gradient": "the optimised gradient against autodiff",
    "translation": "the JAX translation against the PyTorch module",
    "fidelity": "agreement with the deployed model",
    "eot": "more EOT samples",
    "convergence": "convergence",
    "more_restarts": "further restarts",
    "more_steps": "one step against many",
    "transfer": "transfer from a surrogate",
    "black_box": "black-box against white-box attacks",
    "radius": "a doubled radius",
    "huge_budget": "a nearly unbounded attack",
    "response": "the response of the loss",
    "boundary": "the gradient against the decision boundary",
    "binarization": "the binarization test",
    "near_zero": "distances near zero",
    "canaries": "an unchanged endpoint",
    "completion": "the whole budget for every example",
}


def paragraph(report: Report, form: str = "text") -> str:
    """The threat, the attacks, their budgets, the checks and the versions."""
    if form not in _FORMS:
        raise InputError(f"form must be one of {list(_FORMS)}: got {form!r}.")
    parts = _threat, _search, _adaptations, _checks, _certificates, _versions
    return _FORMS[form](" ".join(sentence for part in parts for sentence in part(report)))


def _threat(report: Report) -> Iterator[str]:
    stated, rows = report.threat_model, report.counts.n_evaluated
    threats = [threat.describe() for threat in getattr(report, "threats", [stated])]
    subject = f"We {_VERBS.get(report.kind, 'attacked')} {rows:,} example{'s' * (rows != 1)}"
    if len(threats) == 1:
        yield f"{subject} under one threat model ({threats[0]})."
    else:
        yield (
            f"{subject} under {len(threats)} threat models ({'; '.join(threats)}), and took each "
            "example's worst case."
        )
    if stated.has_success:
        yield f"An attack succeeded if {stated.goal}."
        yield "Examples that the model got wrong with no attack were not counted as successes."
    if stated.metric:
        worst = "highest" if stated.higher_is_worse else "lowest"
        yield f"For each example we kept the point with the {worst} {stated.metric}."


def _search(report: Report) -> Iterator[str]:
    stated, cost = report.threat_model, report.cost
    yield f"The setting was {stated.knowledge[:1].lower()}{stated.knowledge[1:]}."
    by_attack: dict[str, list[Attempt]] = {}
    for attempt in report.attacks:
        if attempt.rows and not attempt.outside_threat:
            by_attack.setdefault(method(attempt), []).append(attempt)
    if by_attack:
        budget = stated.budget.replace("survivor", "unbroken example")
        yield f"The budget was {_PRESET.sub(_NAMED_PRESET, budget)}."
        attacks = _series(name + _budgets(attempts) for name, attempts in by_attack.items())
        yield f"The search and its checks together ran {attacks}."
        if any(a.rows < report.counts.n_eligible for own in by_attack.values() for a in own):
            yield "Some of those runs were given only some of the examples."
    backwards = f" and {cost.backwards:,} backward" * bool(cost.backwards)
    yield f"This took {cost.forwards:,} forward{backwards} passes of single examples."


def _budgets(attempts: Sequence[Attempt]) -> str:
    """The range of each budget over an attack's runs, and its losses."""

    def values(setting: str) -> list[Any]:
        return [a.settings[setting] for a in attempts if setting in a.settings]

    said = [f"{len(attempts)} runs"] * (len(attempts) > 1)
    for setting, unit in {"steps": "steps", "queries": "queries", "restarts": "starts"}.items():
        if (counts := values(setting)) and (max(counts) > 1 or setting != "restarts"):
            ends = dict.fromkeys(f"{count:,}" for count in (min(counts), max(counts)))
            said.append(
                f"{' to '.join(ends)} {unit.removesuffix('s') if max(counts) == 1 else unit}"
            )
    if losses := dict.fromkeys(str(loss).replace("_", "-") for loss in values("loss")):
        said.append(f"{_series(losses)} loss{'es' * (len(losses) > 1)}")
    if smoothed := sum(map(bool, values("smoothing"))):
        said.append(
            "smoothed gradients" + f" in {smoothed} of the runs" * (smoothed < len(attempts))
        )
    return f" ({', '.join(said)})" * bool(said)


def _adaptations(report: Report) -> Iterator[str]:
    if randomness := getattr(report, "randomness", None):
        yield (
            f"As the model is stochastic, each gradient averaged {randomness.eot_samples} draws "
            f"(EOT), and each example was scored on {report.provenance.draws} fresh ones."
        )
    if actions := dict.fromkeys(each.action for each in getattr(report, "adaptations", ())):
        yield from ("The attack was adapted to the defence.", *actions)


def _checks(report: Report) -> Iterator[str]:
    checks = report.checks.values()
    leads = {
        Verdict.PASS: "These checks passed",
        Verdict.FAIL: "These checks failed",
        Verdict.INCONCLUSIVE: "These checks were inconclusive",
        Verdict.SKIPPED: "These checks were not run",
    }
    if all(check.verdict == Verdict.SKIPPED for check in checks):
        yield "No sanity checks were run."
    else:
        for verdict, lead in leads.items():
            if names := dict.fromkeys(_tested(c) for c in checks if c.verdict == verdict):
                yield f"{lead}: {'; '.join(names)}."
    if report.unfinished:
        yield f"The run did not finish. {report.unfinished}"
    if report.reportable:
        yield "The result is that of this search, and is no certificate."
    else:
        yield "The result is therefore withheld, and supports no claim of robustness."


def _certificates(report: Report) -> Iterator[str]:
    found = getattr(report, "certificates", None)
    if found is not None and found.certified.any():
        methods = _series(words for words, count in found.counts.items() if count)
        yield (
            f"Beside it, the certified accuracy was proved by bound propagation ({methods}), with "
            "an allowance for rounding in float32."
        )


def _tested(check: Check) -> str:
    """In a union, a check's name is followed by its threat."""
    name, _, threat = check.name.partition(" (")
    which = f" ({threat}" * (bool(threat) and check.verdict in (Verdict.FAIL, Verdict.INCONCLUSIVE))
    return _CHECKS[name] + which if name in _CHECKS else check.name


def _versions(report: Report) -> Iterator[str]:
    made = report.provenance
    versions = _series(f"{name} {version}" for name, version in made.versions.items())
    devices = f", on {made.hardware}" * bool(made.devices)
    yield f"We used {versions}{devices}, with the random key {list(made.key)}."


def _series(items: Iterable[str]) -> str:
    *others, last = [*items] or [""]
    return f"{', '.join(others)} and {last}" if others else last
