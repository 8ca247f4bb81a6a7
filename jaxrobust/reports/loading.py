"""`load`: open any kind of saved report."""

import dataclasses
import typing
from pathlib import Path
from typing import Any

import jax
import msgspec
import numpy as np

from jaxrobust.core.result import AttackResult, Status
from jaxrobust.errors import InputError
from jaxrobust.reports import saved
from jaxrobust.reports.audit import AuditReport
from jaxrobust.reports.evaluation import EvaluationReport
from jaxrobust.reports.minimum import MinimumPerturbationReport
from jaxrobust.reports.queries import QueryReport, TransferReport
from jaxrobust.reports.report import Report
from jaxrobust.reports.sweep import SweepReport
from jaxrobust.reports.union import UnionReport

KINDS: dict[str, type[Report]] = {
    report.kind: report
    for report in (
        EvaluationReport,
        MinimumPerturbationReport,
        AuditReport,
        QueryReport,
        TransferReport,
        SweepReport,
        UnionReport,
    )
}
_WIDER_BEFORE_THE_FLAG = ("ladder: huge budget", "check: twice the radius")


def load(path: str | Path, *, max_bytes: int = saved.MOST_BYTES) -> Any:
    """Open what `report.save(path)` wrote. No code is run, and a withheld number stays withheld.

    Args:
        path: The report's folder.
        max_bytes: The largest file of arrays to read into memory.

    Raises:
        InputError: If the report is damaged, too large, or from a newer version.
    """
    kind, fields = saved.read(path, max_bytes)
    if not isinstance(kind, str) or kind not in KINDS:
        raise InputError(f"{path} is a {kind!r} report, which only a newer jaxrobust can open.")
    try:
        return _build(KINDS[kind], fields)
    except (ValueError, TypeError, KeyError, AttributeError, msgspec.ValidationError) as error:
        raise InputError(f"{path} is damaged: {error}") from error


def _build(kind: type[Report], fields: dict[str, Any]) -> Report:
    types, values = typing.get_type_hints(kind), {}
    for attempt in fields["attacks"]:
        attempt.setdefault("outside_threat", attempt["name"].startswith(_WIDER_BEFORE_THE_FLAG))
    for field in dataclasses.fields(kind):
        if (name := field.name) in fields or _is_required(field):
            values[name] = _convert(name, fields[name], types[name])
    report = kind(**values)
    _require_one_length(report)
    return report


def _convert(name: str, value: Any, kind: Any) -> Any:
    if name == "examples":
        return AttackResult(**value)
    if name == "reports":  # Those of a union's threats.
        return tuple(None if each is None else _build(EvaluationReport, each) for each in value)
    return msgspec.convert(value, kind, dec_hook=_array)


def _is_required(field: dataclasses.Field[Any]) -> bool:
    """A field with a default is one that an earlier release did not save."""
    return field.default is field.default_factory is dataclasses.MISSING


def _array(kind: type, value: Any) -> np.ndarray:
    if not isinstance(value, np.ndarray):
        raise TypeError(f"an array was expected, but it has a {type(value).__name__}")
    return value


def _require_one_length(report: Report) -> None:
    examples, inputs = report.examples, report.inputs
    columns = jax.tree.leaves((examples, inputs.x, inputs.y, inputs.row_ids, inputs.limits))
    if (found := getattr(report, "certificates", None)) is not None:
        columns += [found.margin, found.method]
    if len({len(_array(np.ndarray, column)) for column in columns}) > 1 or not len(inputs.x):
        raise ValueError("its arrays do not have one row for each example")
    context = jax.tree.leaves(inputs.context)
    if not {len(_array(np.ndarray, column)) for column in context} <= {1, len(inputs.x)}:
        raise ValueError("its context does not have one row for each example")
    if examples.x_adv.shape != inputs.x.shape or not np.isin(examples.status, list(Status)).all():
        raise ValueError("its examples do not fit its inputs")
