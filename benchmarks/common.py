"""What the benchmarks share: arguments, timing, models and tables."""

import argparse
import os
import platform
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import joblib

import jaxrobust as jrb
from benchmarks.checkpoints import Checkpoint

T = TypeVar("T")


class Result(NamedTuple):
    """A search. Its curve has the passes so far and the survivors after each stage."""

    curve: list[tuple[int, int]]
    seconds: float
    withheld: bool = False

    @classmethod
    def of(cls, report: jrb.EvaluationReport, seconds: float) -> "Result":
        """Passes that belong to no stage, such as the gradient check's, count before the first."""
        passes = report.cost.passes - sum(attempt.cost.passes for attempt in report.attacks)
        survivors = report.counts.n_clean_correct
        curve = [(passes, survivors)]
        for attempt in report.attacks:
            passes += attempt.cost.passes
            survivors -= attempt.new_flips
            curve.append((passes, survivors))
        return cls([*curve, (passes, report.counts.n_survivors)], seconds, not report.reportable)

    @property
    def passes(self) -> int:
        return self.curve[-1][0]

    @property
    def survivors(self) -> int:
        return self.curve[-1][1]

    def __str__(self) -> str:
        return f"{self.survivors} (withheld)" if self.withheld else str(self.survivors)


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the folder of checkpoints and images")
    return parser


def load(checkpoint: Checkpoint, data: Path) -> tuple[jrb.Model, jrb.Threat]:
    model = jrb.from_function(checkpoint.apply, jax.device_put(checkpoint.weights(data)))
    return model, getattr(jrb, checkpoint.norm)(checkpoint.eps)


def kept(make: Callable[..., T], *arguments: Any) -> T:
    """What `make` gives. It is stored in the folder that BENCHMARK_CACHE names, if that is set."""
    return joblib.Memory(os.environ.get("BENCHMARK_CACHE"), verbose=0).cache(make)(*arguments)


def timed(function: Callable[[], T]) -> tuple[T, float]:
    time.sleep(0.05)  # Let the other library's worker threads stop spinning.
    start = time.perf_counter()
    result = jax.block_until_ready(function())
    return result, time.perf_counter() - start


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def in_turn(functions: Mapping[str, Callable[[], Any]], repeats: int) -> dict[str, list[float]]:
    """Time each function once in every round, so that a slow spell hits them all."""
    rounds = [{name: timed(run)[1] for name, run in functions.items()} for _ in range(repeats)]
    return {name: [times[name] for times in rounds] for name in functions}


def median_ratio(slow: Sequence[float], fast: Sequence[float]) -> float:
    return statistics.median(a / b for a, b in zip(slow, fast, strict=True))


def print_hardware() -> None:
    device, info = jax.devices()[0], Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    cpu = f"{names[0] if names else platform.processor()}, {os.cpu_count()} cores"
    name = cpu if device.platform == "cpu" else device.device_kind
    print(f"{name}; jax {jax.__version__} with {jax.local_device_count()} device(s)\n")


def print_header(*titles: str) -> None:
    print_row(titles)
    print("|" + "---|" * len(titles))


def print_row(cells: Iterable[Any]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
