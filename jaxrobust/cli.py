"""The `jaxrobust` command."""

import argparse
import contextlib
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, get_args

import jax
import platformdirs

from jaxrobust import arguments as read
from jaxrobust.api.estimate import estimate
from jaxrobust.api.evaluate import evaluate
from jaxrobust.api.verify import verify
from jaxrobust.checks.gradient.standalone import check_gradient
from jaxrobust.demo import run_demo
from jaxrobust.errors import InputError, NotDifferentiableError
from jaxrobust.models.model import Model, Output
from jaxrobust.reports.loading import load
from jaxrobust.reports.report import Report
from jaxrobust.runtime.devices import use_cpu_cores
from jaxrobust.spelling import for_command_line
from jaxrobust.stages.presets import PRESETS
from jaxrobust.threats import L0, L1, L2, Linf
from jaxrobust.transforms.repairs import find_obstacles
from jaxrobust.vnnlib.solver import solve

_PASSED, _FAILED_CHECK, _BAD_INPUT, _CRASHED, _INTERRUPTED = 0, 1, 2, 3, 130
_NORMS = {norm.__name__.lower(): norm for norm in (Linf, L2, L1, L0)}
_EXPORTS = ("html", "markdown", "latex", "csv")
_CACHE_BYTES = 1 << 30
_STATUSES = (
    "exit status: 0 if the checks pass, 1 if one fails or the number is withheld, 2 for bad input, "
    "3 for any other error, and 130 after Ctrl-C"
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    options = _parser().parse_args(arguments)
    try:
        if arguments is None:  # A program that calls us keeps its own settings.
            _keep_compiled_programs()
        if jax.config.values["jax_num_cpu_devices"] < 0:
            with contextlib.suppress(InputError):  # JAX has started, in a program that called us.
                use_cpu_cores()
        return _PASSED if options.command(options) else _FAILED_CHECK
    except InputError as error:
        print(f"jaxrobust: {_spelled(error, options)}", file=sys.stderr)
        return _BAD_INPUT
    except KeyboardInterrupt as stop:
        notes = [_spelled(note, options) for note in getattr(stop, "__notes__", [])]
        print("jaxrobust: Interrupted.", *notes, file=sys.stderr)
        if arguments is None:  # Python would wait for whatever XLA is compiling or running.
            sys.stdout.flush()
            os._exit(_INTERRUPTED)
        return _INTERRUPTED
    except Exception:  # Python's own status for this, 1, would read as a failed check.
        traceback.print_exc()
        return _CRASHED


def _keep_compiled_programs() -> None:
    """Turn on JAX's persistent cache, unless the user has set one up."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", platformdirs.user_cache_dir("jaxrobust"))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _evaluate(options: argparse.Namespace) -> bool:
    if not options.overwrite:
        _require_new(_exports(options).values())
    run = {name: getattr(options, name) for name in ("folder", "time_limit", "progress", "certify")}
    return _present(evaluate(**_evaluation(options), **run), options)


def _estimate(options: argparse.Namespace) -> bool:
    print(estimate(**_evaluation(options)))
    return True


def _evaluation(options: argparse.Namespace) -> dict[str, Any]:
    threat = _NORMS[options.norm](options.eps, _bounds(options), levels=options.levels)
    model, x, y = _model_and_data(options)
    search = {"preset": options.preset, "adapt": not options.no_adapt}
    key = jax.random.key(options.seed)
    return {"model": model, "threat": threat, "x": x, "y": y, "key": key, **search}


def _check(options: argparse.Namespace) -> bool:
    model, x, y = _model_and_data(options)
    key = jax.random.key(options.seed)
    for obstacle in find_obstacles(model, x, key=key):
        print(f"Obstacle: {obstacle}")
    try:
        check = check_gradient(model, x, y, key=key, bounds=_bounds(options))
    except NotDifferentiableError as error:
        print(f"gradient: fail. {error}")
        return False
    print(_spelled(check, options))
    return check.passed


def _show(options: argparse.Namespace) -> bool:
    return _present(load(options.report), options)


def _verify(options: argparse.Namespace) -> bool:
    report = load(options.report)
    check = verify(report, read.model(options.model, options.output).model)
    print(check)
    return check.passed and report.reportable


def _vnnlib(options: argparse.Namespace) -> bool:
    answer = solve(options.network, options.property, timeout=options.timeout, seed=options.seed)
    print(answer)
    if answer.reason:
        print(f"jaxrobust: {answer.reason}", file=sys.stderr)
    return True


def _demo(options: argparse.Namespace) -> bool:
    run_demo()
    return True


def _model_and_data(options: argparse.Namespace) -> tuple[Model, Any, Any]:
    x, y = read.data(options.data, options.labels, options.divide, options.rows)
    loaded = read.model(options.model, options.output)
    return loaded.model, loaded.arranged(x), y


def _present(report: Report, options: argparse.Namespace) -> bool:
    print(_spelled(report.details() if options.details else report, options))
    for name, path in _exports(options).items():
        getattr(report, f"to_{name}")(path, overwrite=options.overwrite)
    return report.reportable


def _exports(options: argparse.Namespace) -> dict[str, Path]:
    """The file for each format that was asked for."""
    return {name: path for name in _EXPORTS if (path := getattr(options, name)) is not None}


def _require_new(paths: Iterable[Path]) -> None:
    """Refuse now what an export would refuse only after the whole evaluation."""
    for path in paths:
        if path.is_file() and path.stat().st_size:
            raise InputError(
                f"{path} exists. Name another file, or pass --overwrite to replace it."
            )


def _spelled(message: object, options: argparse.Namespace) -> str:
    return for_command_line(str(message), takes_output=read.is_onnx(getattr(options, "model", "")))


def _bounds(options: argparse.Namespace) -> Any:
    return None if options.unbounded else tuple(options.bounds)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="jaxrobust",
        description="Tell whether a robustness number can be trusted.",
        epilog=_STATUSES,
    )
    parser.add_argument("--version", action="version", version=metadata.version("jaxrobust"))
    commands = parser.add_subparsers(required=True, metavar="command")

    def command(run: Callable[..., bool], summary: str, *groups: Callable[..., None]) -> None:
        name = run.__name__.lstrip("_")
        own = commands.add_parser(name, help=summary, description=summary, epilog=_STATUSES)
        own.set_defaults(command=run)
        for add in groups:
            add(own)

    search = _add_model, _add_data, _add_search
    command(_evaluate, "check, attack and report", *search, _add_run, _add_exports)
    command(_estimate, "say how long evaluate would take, from a short trial", *search)
    command(_check, "list what hides the gradient, and check it", _add_model, _add_data)
    command(_show, "print or export a report, finished or not", _add_report, _add_exports)
    command(_verify, "replay a saved report's examples on a model", _add_report, _add_model)
    command(_vnnlib, "decide a VNN-LIB property: sat, unsat, unknown or timeout", _add_property)
    command(_demo, "evaluate a sound model, and one with a hidden gradient")
    return parser


def _add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        help="an .onnx file; a timm or Hugging Face image classifier, as owner/name or a folder; "
        "or module:function, which takes no arguments and returns a jrb.Model",
    )
    parser.add_argument(
        "--output", choices=get_args(Output), help="what an .onnx file gives (default: logits)"
    )


def _add_report(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("report", type=Path, help="the report's folder")


def _add_property(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("network", type=Path, help="an .onnx file")
    add("property", type=Path, help="a .vnnlib file, which describes the unsafe inputs and outputs")
    add("--timeout", type=read.number, default=300, metavar="SECONDS", help="default: 300")
    add("--seed", type=int, default=0)


def _add_data(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", type=Path, help="an .npz file with x and y, or an .npy file of x")
    add("labels", type=Path, nargs="?", help="an .npy file of y")
    add("--divide", type=read.number, metavar="N", help="divide x by this, such as 255")
    add("--rows", type=int, metavar="N", help="take the first so many")
    add(
        "--bounds",
        type=read.number,
        nargs=2,
        default=(0, 1),
        metavar=("LOW", "HIGH"),
        help="default: 0 1",
    )
    add("--unbounded", action="store_true", help="inputs have no bounds")
    add("--seed", type=int, default=0)


def _add_search(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--eps", type=read.number, required=True, help="the radius, such as 0.3 or 8/255")
    add("--norm", type=str.lower, choices=_NORMS, default="linf")
    add("--levels", type=int, help="the size of the grid that inputs lie on, such as 256")
    add("--preset", choices=PRESETS, default="standard")
    add("--no-adapt", action="store_true", help="attack the gradient exactly as given")


def _add_run(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--folder",
        type=Path,
        help="save the report here as it goes, and go on from here with more time or a stronger "
        "preset",
    )
    add(
        "--time-limit",
        type=read.number,
        metavar="SECONDS",
        help="stop then, and report what was found, with the figure withheld",
    )
    add(
        "--progress",
        action=argparse.BooleanOptionalAction,
        help="by default, a bar on a terminal, and a line every half minute in a log",
    )
    add("--certify", action="store_true", help="also prove a lower bound on robust accuracy")


def _add_exports(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--details", action="store_true", help="print the evidence and every attack"
    )
    for name in _EXPORTS:
        parser.add_argument(f"--{name}", type=Path, metavar="FILE", help=f"also write {name}")
    parser.add_argument(
        "--overwrite", action="store_true", help="replace those files if they exist"
    )
