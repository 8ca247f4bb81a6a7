"""The files that RobustBench asks for: a model's `model_info`, and a tensor of its examples."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrobust.errors import InputError
from jaxrobust.reports import markup
from jaxrobust.storage import files

if TYPE_CHECKING:
    from jaxrobust.reports.evaluation import EvaluationReport

_DESCRIPTION = {
    "link": "",
    "name": "",
    "authors": "",
    "additional_data": False,
    "number_forward_passes": 1,
    "dataset": "",
    "venue": "",
    "architecture": "",
}


def export(
    report: "EvaluationReport", folder: Path, name: str, info: Mapping[str, Any], overwrite: bool
) -> dict[str, Any]:
    """See `EvaluationReport.to_robustbench`."""
    from jaxrobust.importers.pytorch.tensors import serialised

    if not re.fullmatch(r"\w[\w.+-]*", name):
        raise InputError(f"model_id must be a name such as Wong2020Fast, with no folder: {name!r}.")
    if unknown := sorted(set(info) - set(_DESCRIPTION)):
        raise InputError(f"{unknown[0]} is not one of model_info's {list(_DESCRIPTION)}.")
    _require_its_threat(report)
    figures = {
        "eps": _radius(report.threat_model.eps),
        "clean_acc": _percent(report.clean_accuracy),
        "reported": _percent(report.robust_accuracy),
        "autoattack_acc": _percent(report.autoattack_accuracy) if report.by_autoattack else "",
    }
    model_info = _DESCRIPTION | dict(info) | figures
    flipped = report.examples.success.reshape(-1, *[1] * (report.inputs.x.ndim - 1))
    tensor = serialised(np.where(flipped, report.examples.x_adv, report.inputs.x))
    path = folder / f"{name}.pt"
    if path.exists() and not overwrite and path.read_bytes() != tensor:
        raise InputError(f"{path} has other content. Name another, or pass overwrite=True.")
    folder.mkdir(parents=True, exist_ok=True)
    markup.written(folder / f"{name}.json", json.dumps(model_info, indent=2) + "\n", overwrite)
    with files.replacing(path) as temporary:
        temporary.write_bytes(tensor)
    return model_info


def _require_its_threat(report: "EvaluationReport") -> None:
    """A figure under any other would be taken for what it is not."""
    threat = report.threat_model
    is_whole = threat.free_features is None and not (threat.per_row or threat.one_hot)
    is_ball = threat.norm in ("Linf", "L2") and isinstance(threat.eps, int | float)
    is_plain = threat.classifies and not report.targeted and report.detection is None
    if not (is_whole and is_ball and is_plain and threat.bounds in ((0, 1), [0, 1])):
        raise InputError(
            "RobustBench's figures are for misclassification, under Linf or L2 with one eps, on "
            f"all features in [0, 1]. This report is for: {threat.describe()}; {threat.goal}."
        )


def _percent(share: float) -> str:
    return f"{100 * share:.2f}"


def _radius(eps: float) -> str:
    """In 255ths if it is a few of them, as RobustBench writes it."""
    levels = 255 * eps
    is_whole = 0 < levels < 33 and abs(levels - round(levels)) < 1e-3
    return f"{round(levels)}/255" if is_whole else f"{eps:g}"
