"""Run the accelerator tests, and time PGD, `measure` and `evaluate` beside PyTorch's peers.

    python -m benchmarks.accelerator [--small] [--out figures.json]

It needs no download and no data. `--small` takes toy networks, for a CPU.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import torch
import torchattacks
from pyautoattack import AutoAttack

import jaxrobust as jrb
from benchmarks import common
from benchmarks.large_models import LARGE, SMALL, Network

EPS, STEPS = 8 / 255, 20
ROWS = {"WRN-28-10": 128, "ResNet-50": 32}
TESTS = ("tests/test_accelerators.py", "tests/test_run.py")


class Case:
    """One trained network and its rows, in both frameworks."""

    def __init__(self, network: Network, rows: int) -> None:
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.net = network.trained(self.device)
        self.x, self.y = network.images(rows, 0, self.device)
        images = self.x.permute(0, 2, 3, 1).cpu().numpy(), self.y.cpu().numpy()
        self.ours = network.in_jax(self.net), jrb.Linf(EPS), *jax.device_put(images)

    def survivors(self, x_adv: torch.Tensor) -> int:
        """Reading the count also waits for the GPU."""
        right = (self.net(self.x).argmax(1) == self.y) & (self.net(x_adv).argmax(1) == self.y)
        return int(right.sum())

    def torchattacks(self) -> int:
        return self.survivors(torchattacks.PGD(self.net, EPS, EPS / 4, STEPS)(self.x, self.y))

    def autoattack(self) -> int:
        attack = AutoAttack(self.net, norm="Linf", eps=EPS, seed=0, device=self.device)
        return self.survivors(attack.run_standard_evaluation(self.x, self.y, batch_size=250)[0])

    def pgd(self) -> int:
        attack = jrb.PGD(STEPS, step_size=0.25)
        return standing(jrb.run(attack, *self.ours, key=jax.random.key(0), until="budget"))

    def evaluate(self, **options: Any) -> int:
        return standing(jrb.evaluate(*self.ours, key=jax.random.key(0), **options).examples)

    def measure(self) -> int:
        jitted = jax.jit(jrb.measure, static_argnames="checks")
        return standing(jitted(*self.ours, key=jax.random.key(0), checks=False).examples)


def standing(examples: jrb.AttackResult) -> int:
    return int((examples.clean_correct & ~examples.success).sum())


def figures(case: Case, small: bool) -> dict[str, dict[str, float]]:
    """Each job's survivors, and the seconds of its first and second call."""
    jobs: dict[str, Callable[[], int]] = {
        "torchattacks PGD": case.torchattacks,
        "jaxrobust PGD": case.pgd,
        "AutoAttack": case.autoattack,
        "evaluate": partial(case.evaluate, checks=not small),
        "evaluate, bfloat16 search": partial(case.evaluate, checks=not small, bfloat16_search=True),
        "measure, no checks": case.measure,
    }
    found = {}
    for name, job in jobs.items():
        survivors, first = common.timed(job)
        second = first if name == "AutoAttack" else common.timed(job)[1]  # It compiles nothing.
        found[name] = {"survivors": survivors, "first": first, "second": second}
        peer = found["torchattacks PGD" if "PGD" in name else "AutoAttack"]["second"]
        common.print_row(
            [name, survivors, *(f"{s:.2f} s, {peer / s:.1f}x" for s in (first, second))]
        )
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a toy network, and no tests")
    parser.add_argument("--only", choices=[*LARGE, *SMALL], help="one network, and no tests")
    parser.add_argument("--out", type=Path, default=Path("accelerator.json"))
    arguments = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the card.
    torch.backends.cudnn.benchmark = True
    if arguments.small:  # On toy layers, more threads only wait for each other.
        torch.set_num_threads(1)
    names = [arguments.only] if arguments.only else list(SMALL if arguments.small else LARGE)
    results: dict[str, Any] = {"device": jax.devices()[0].device_kind, "jax": jax.__version__}
    if not (arguments.small or arguments.only):
        command = [sys.executable, "-m", "pytest", "-q", "-n", "auto", *TESTS]
        results["tests_passed"] = not subprocess.run(command, check=False).returncode
    common.print_hardware()
    for name in names:
        common.print_header(name, "Survivors", "First call, and speed-up", "Second call")
        case = Case((LARGE | SMALL)[name], ROWS.get(name, 2))
        results[name] = figures(case, arguments.small)
        arguments.out.write_text(json.dumps(results, indent=1))
    sys.exit(not results.get("tests_passed", True))


if __name__ == "__main__":
    main()
