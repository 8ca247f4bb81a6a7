"""`verify`: replay a report's examples against a model."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrobust.checks.check import Check, Verdict
from jaxrobust.core.problem import read_problem
from jaxrobust.core.result import Status
from jaxrobust.errors import InputError
from jaxrobust.host.detector import guarded
from jaxrobust.host.provenance import model_digests
from jaxrobust.host.replay import replay
from jaxrobust.host.session import Session
from jaxrobust.models.model import Model
from jaxrobust.objectives.goals import Misclassify, Rule, Targeted
from jaxrobust.reports.document import printable
from jaxrobust.reports.loading import load
from jaxrobust.reports.report import Report
from jaxrobust.runtime.meshes import on_auto_axes
from jaxrobust.threats.base import Threat

_FEWEST_DRAWS = 64


@on_auto_axes
def verify(
    report: Report | str | Path,
    model: Model,
    *,
    goal: Rule | None = None,
    detector: Any = None,
    threat: Threat | None = None,
) -> Check:
    """Score the stored clean inputs and examples again, and see whether every row ends the same.

    A pass shows that the counts are true of this model. It does not search, so it says nothing of
    the survivors, and a withheld number stays withheld. It costs two forward passes a row.

    Args:
        report: A report, or the folder that it was saved in.
        model: The model to replay on.
        goal: The report's goal, if that was a `Goal` of your own.
        detector: The report's detector, if it had one.
        threat: The report's threat, if that was of a class of your own.
    """
    report = load(report) if isinstance(report, str | Path) else report
    if not isinstance(report, Report):
        raise InputError(
            f"verify takes a report or its folder, and then a model: got {type(report).__name__}."
        )
    inputs, stored, made = report.inputs, report.examples, report.provenance
    model, goal = guarded(model, _goal(report, goal, detector), detector)
    key = jax.random.wrap_key_data(jax.numpy.array(made.key, np.uint32), impl=made.key_type)
    threat = threat or report.threat_model.rebuild(inputs.mask)
    options = {"key": key, "goal": goal, "row_ids": inputs.row_ids}
    draws = made.draws if made.draws > 1 else _FEWEST_DRAWS
    session = Session(read_problem(model, threat, inputs.x, inputs.y, draws=draws, **options))
    clean, judged = session.state.clean, replay(session, np.asarray(stored.x_adv)).judged
    success = clean.correct & judged.met

    unchecked = (stored.status == Status.CUT_SHORT) & ~stored.clean_correct
    differing = {
        "clean_differs": ((clean.correct | clean.already_target) != stored.clean_correct)
        & ~unchecked,
        "flips_lost": stored.success & ~success,
        "flips_gained": success & ~stored.success & stored.clean_correct,
    }
    same = model_digests(model, inputs.x)[0] == made.fingerprint["weights"]
    evidence = {name: inputs.row_ids[flags].tolist() for name, flags in differing.items()}
    counts = report.counts
    finding = (
        f"{counts.n_flipped - len(evidence['flips_lost'])} of {counts.n_flipped} flips hold. "
        f"{len(evidence['flips_gained'])} survivors' points flip this model, and "
        f"{len(evidence['clean_differs'])} of {counts.n_evaluated} clean verdicts differ. The "
        f"weights' digest is {'' if same else 'not '}the report's."
    ) + " The report's number is withheld all the same." * (not report.reportable)
    if not any(evidence.values()):
        return Check("verify", Verdict.PASS, finding, evidence=evidence)
    precision = printable(made.matmul_precision)
    todo = f"Check the weights, the preprocessing and the matmul precision ({precision})."
    return Check("verify", Verdict.FAIL, finding, todo, evidence)


def _goal(report: Report, goal: Rule | None, detector: Any) -> Rule:
    if (getattr(report, "detection", None) is None) != (detector is None):
        raise InputError("Pass detector= if the report was made with one, and only then.")
    if goal is None and report.threat_model.has_custom_goal:
        raise InputError(f"Success was that {report.threat_model.goal}. Pass that goal as goal=.")
    targets = report.inputs.targets
    return goal or (Misclassify() if targets is None else Targeted(targets))
