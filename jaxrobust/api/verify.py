"""`verify`: replay a report's examples against a model."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from jaxrobust.arrays import take_rows
from jaxrobust.checks.check import Check, Verdict
from jaxrobust.core.problem import read_problem
from jaxrobust.core.result import Status
from jaxrobust.errors import InputError
from jaxrobust.host.detector import guarded
from jaxrobust.host.provenance import model_digests
from jaxrobust.host.replay import replay
from jaxrobust.host.session import Session
from jaxrobust.models.context import read_context
from jaxrobust.models.model import Model
from jaxrobust.objectives.rule import Rule
from jaxrobust.reports.document import printable
from jaxrobust.reports.loading import load
from jaxrobust.reports.report import Report
from jaxrobust.reports.union import UnionReport, worst_cases
from jaxrobust.runtime.meshes import on_the_host
from jaxrobust.threats.base import Threat

_FEWEST_DRAWS = 64
_METRIC_TOLERANCE = 1e-3
"""How far rounding may move a row's metric, relative to the largest."""


@on_the_host("the model itself on the report's examples")
def verify(
    report: Report | str | Path,
    model: Model,
    *,
    goal: Rule | None = None,
    detector: Any = None,
    threat: Threat | list[Threat] | None = None,
    context: PyTree = None,
) -> Check:
    """Score the stored clean inputs and examples again, and see whether every row ends the same.

    A pass shows that the counts are true of this model. It does not search, so it says nothing of
    the survivors, and a withheld number stays withheld. It costs four forward passes a row.
    The context, the limits and a ready-made goal come from the report. A metric is compared too.

    Args:
        report: A report, or the folder that it was saved in.
        model: The model to replay on.
        goal: The report's goal, if that was a `Goal` of your own.
        detector: The report's detector, if it had one.
        threat: The report's threat, if that was of a class of your own. For a union, the list.
        context: The report's context, if that was in a container of your own. Only lists, tuples
            and dicts with text keys are saved as they are.
    """
    report = load(report) if isinstance(report, str | Path) else report
    if not isinstance(report, Report):
        raise InputError(
            f"verify takes a report or its folder, and then a model: got {type(report).__name__}."
        )
    context = read_context(context, report.counts.n_evaluated)
    if isinstance(report, UnionReport):
        check = _verify_union(report, model, goal, detector, threat, context)
    else:
        check = _verify(report, model, goal, detector, threat, context)
    reminder = " The report's number is withheld all the same." * (not report.reportable)
    return replace(check, finding=check.finding + reminder)


def _verify(
    report: Report, model: Model, goal: Rule | None, detector: Any, threat: Any, context: PyTree
) -> Check:
    if (getattr(report, "detection", None) is None) != (detector is None):
        raise InputError("Pass detector= if the report was made with one, and only then.")
    inputs, stored, made = report.inputs, report.examples, report.provenance
    model, goal = guarded(model, goal or report.rebuild_goal(), detector)
    key = jax.random.wrap_key_data(jax.numpy.array(made.key, np.uint32), impl=made.key_type)
    threat = threat or report.rebuild_threat()
    options = {"key": key, "goal": goal, "row_ids": inputs.row_ids}
    options["context"] = inputs.context if context is None else context
    draws = made.draws if made.draws > 1 else _FEWEST_DRAWS
    session = Session(read_problem(model, threat, inputs.x, inputs.y, draws=draws, **options))
    clean, judged, *_ = replay(session, np.asarray(stored.x_adv))
    success = clean.correct & judged.met

    unchecked = (stored.status == Status.CUT_SHORT) & ~stored.clean_correct
    differing = {
        "clean_differs": ((clean.correct | clean.already_target) != stored.clean_correct)
        & ~unchecked,
        "flips_lost": stored.success & ~success,
        "flips_gained": success & ~stored.success & stored.clean_correct,
    }
    rows = session.problem.rows
    if (harm := _stored_harm(report)) is not None:
        scored = judged.feasible & ~_far(clean.harm, harm[0]) & ~_far(judged.harm, harm[1])
        differing["metric_differs"] = ~scored & ~np.isnan(harm).any(axis=0)
    # A run takes its digest from the traced model or the plain one, where NumPy folds its weights.
    forms = session.problem.model, model
    digests = (model_digests(form, rows.x, rows.context)[0] for form in forms)
    same = made.fingerprint["weights"] in digests
    evidence = {name: inputs.row_ids[flags].tolist() for name, flags in differing.items()}
    counts = report.counts
    finding = (
        f"{counts.n_flipped - len(evidence['flips_lost'])} of {counts.n_flipped} flips hold. "
        f"{len(evidence['flips_gained'])} survivors' points flip this model, and "
        f"{len(evidence['clean_differs'])} of {counts.n_evaluated} clean verdicts differ. The "
        f"weights' digest is {'' if same else 'not '}the report's."
    )
    if changed := evidence.get("metric_differs"):
        finding += f" The {report.threat_model.metric} differs on {len(changed)} rows."
    if not any(evidence.values()):
        return Check("verify", Verdict.PASS, finding, evidence=evidence)
    precision = printable(made.matmul_precision)
    todo = f"Check the weights, the preprocessing and the matmul precision ({precision})."
    return Check("verify", Verdict.FAIL, finding, todo, evidence)


def _stored_harm(report: Report) -> np.ndarray | None:
    """The metric on the clean rows and on the examples, signed so that higher is worse."""
    if report.examples.metric is None:
        return None
    both = np.array([report.examples.clean_metric, report.examples.metric])
    return both if report.threat_model.higher_is_worse else -both


def _far(found: np.ndarray | None, stored: np.ndarray) -> np.ndarray:
    if found is None:
        raise InputError("The report has a metric, and this goal has none. Pass the report's goal.")
    scale = np.abs(stored[np.isfinite(stored)]).max(initial=0)
    return ~np.isclose(found, stored, rtol=0, atol=_METRIC_TOLERANCE * scale)


def _verify_union(
    report: UnionReport,
    model: Model,
    goal: Rule | None,
    detector: Any,
    threats: Any,
    context: PyTree,
) -> Check:
    """Verify each threat's report under its own threat, and that the union is made of those."""
    threats = [None] * len(report.reports) if threats is None else threats
    if not isinstance(threats, list | tuple) or len(threats) != len(report.reports):
        raise InputError(f"The report is of {len(report.reports)} threats. Pass a list of them.")
    findings, next_step = [], ""
    evidence: dict[str, list[int]] = {}
    for index, (part, threat) in enumerate(zip(report.reports, threats, strict=True)):
        if part is None:
            continue
        own_goal = goal and goal.with_targets(part.inputs.targets)
        own_threat = threat and threat.split()[0].with_rows(part.inputs.limits)
        own_context = take_rows(context, report.attacked[index])
        check = _verify(part, model, own_goal, detector, own_threat, own_context)
        findings.append(f"Threat {index + 1}: {check.finding}")
        next_step = next_step or check.next_step
        for name, ids in check.evidence.items():
            evidence[name] = sorted({*evidence.get(name, []), *ids})
    merged = worst_cases(report.reports, report.attacked)[0]
    if not eqx.tree_equal(*jax.tree.map(np.nan_to_num, (merged, report.examples))):
        findings.append("The union's examples are not the worst of its threats'.")
        next_step = next_step or "The report was edited. Evaluate again."
    verdict = Verdict.FAIL if next_step else Verdict.PASS
    return Check("verify", verdict, " ".join(findings), next_step, evidence)
