"""`from_onnx` on exports of the published checkpoints, against onnxruntime.

Each is exported by PyTorch with its batch fixed at 1, and two are also quantised to int8 QDQ by
onnxruntime. It exits with an error if a flip that `evaluate` reports does not replay there.
"""

import logging
import tempfile
import warnings
from pathlib import Path

import jax
import numpy as np
import onnxruntime
import torch
from onnxruntime import quantization

import jaxrobust as jrb
from benchmarks import common
from benchmarks.checkpoints import CHECKPOINTS, Checkpoint
from benchmarks.torch_checkpoints import FORWARD, Network, abs_cnn

QUANTISED = ("mnist_wong_kolter_linf01", "cifar10_resnet2b_linf")
FORWARDS = FORWARD | {"mnist_abs_binary_cnn": lambda net, x: abs_cnn(net, (x >= 0.5).float())}
COMPARED_ROWS, CALIBRATION_ROWS = 1000, 100


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, x: np.ndarray) -> None:
        self.feeds = ({"x": row[None]} for row in x)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.feeds, None)


def export(checkpoint: Checkpoint, data: Path, x: np.ndarray, path: Path) -> None:
    network = Network(FORWARDS[checkpoint.name], checkpoint.weights(data)).eval()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network, (torch.tensor(x[:1]),), path, input_names=["x"], dynamo=False)


def runtime_scores(path: Path, x: np.ndarray) -> np.ndarray:
    """What onnxruntime gives with its default settings, one row at a time."""
    session = onnxruntime.InferenceSession(path)
    return np.concatenate([session.run(None, {"x": row[None]})[0] for row in x])


def replayed(path: Path, report: jrb.EvaluationReport, y: np.ndarray) -> tuple[int, int]:
    """How many of a report's flips onnxruntime misclassifies too, and how many there are."""
    flipped = np.asarray(report.examples.success)
    wrong = runtime_scores(path, np.asarray(report.examples.x_adv)).argmax(1) != y
    return int(wrong[flipped].sum()), int(flipped.sum())


def compare(path: Path, threat: jrb.Threat, x: np.ndarray, y: np.ndarray, rows: int) -> bool:
    model = jrb.from_onnx(path)
    ours, theirs = np.asarray(model(x)), runtime_scores(path, x)
    report = jrb.evaluate(model, threat, x[:rows], y[:rows], key=jax.random.key(0))
    confirmed, flips = replayed(path, report, y[:rows])
    common.print_row(
        [
            f"`{path.stem}`",
            f"{np.abs(ours - theirs).max():.1e}",
            int((ours.argmax(1) == theirs.argmax(1)).sum()),
            report.counts.n_clean_correct,
            report.counts.n_survivors,
            f"{confirmed} of {flips}",
            "yes" if report.reportable else "no",
        ]
    )
    return confirmed == flips


def main() -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--rows", type=int, default=50, help="how many to attack")
    parser.add_argument("--only", nargs="+", default=list(FORWARDS), choices=FORWARDS)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)  # The quantiser's advice on preparing a model.
    jrb.use_cpu_cores()
    common.print_hardware()
    agreement = ["Largest difference", f"Same class, of {COMPARED_ROWS:,}"]
    attack = [f"Correct, of {arguments.rows}", "Survivors", "Flips replayed", "Reportable"]
    common.print_header("Export", *agreement, *attack)
    all_replay = True
    with tempfile.TemporaryDirectory() as folder:
        for checkpoint in (CHECKPOINTS[name] for name in arguments.only):
            x, y = checkpoint.images(arguments.data, slice(COMPARED_ROWS))
            x = np.ascontiguousarray(np.moveaxis(x, -1, 1))
            paths = [Path(folder, f"{checkpoint.name}.onnx")]
            export(checkpoint, arguments.data, x, paths[0])
            if checkpoint.name in QUANTISED:
                paths.append(Path(folder, f"{checkpoint.name}_int8.onnx"))
                calibration = Calibration(x[-CALIBRATION_ROWS:])
                quantization.quantize_static(*paths, calibration, per_channel=True)
            threat = getattr(jrb, checkpoint.norm)(checkpoint.eps)
            for path in paths:
                all_replay &= compare(path, threat, x, y, arguments.rows)
    if not all_replay:
        raise SystemExit("Some flips do not replay in onnxruntime.")


if __name__ == "__main__":
    main()
