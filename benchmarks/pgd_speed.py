"""PGD-40 on 256 rows, beside torchattacks, Foolbox and ART. It uses a GPU where there is one.

Every library takes a uniform random start and 40 sign steps of eps / 4 on cross-entropy.
"""

import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import foolbox
import jax
import numpy as np
import torch
import torchattacks
from art.attacks.evasion import ProjectedGradientDescentPyTorch
from art.estimators.classification import PyTorchClassifier

import jaxrobust as jrb
from benchmarks import common
from benchmarks.checkpoints import CHECKPOINTS, Checkpoint
from benchmarks.torch_checkpoints import to_torch, torch_network

NAMES = (
    "mnist_trades_linf",
    "mnist_wong_kolter_linf01",
    "mnist_madry_tiny",
    "cifar10_resnet2b_linf",
)
ROWS, STEPS, STEP_SIZE = 256, 40, 0.25
FLIP_SEEDS = 3


class Peers:
    """The three libraries on one checkpoint. Each method attacks, and counts the flips."""

    def __init__(self, checkpoint: Checkpoint, data: Path, device: str) -> None:
        self.eps, self.device = checkpoint.eps, device
        self.net = torch_network(checkpoint, data, device)
        self.x, self.y = to_torch(*checkpoint.images(data, slice(ROWS)), device)
        self.correct = self.net(self.x).argmax(1) == self.y

    def flips(self, x_adv: torch.Tensor) -> int:
        return int((self.correct & (self.net(x_adv).argmax(1) != self.y)).sum())

    def torchattacks(self, batch: int = ROWS, channels_last: bool = False) -> int:
        attack = torchattacks.PGD(self.net, self.eps, STEP_SIZE * self.eps, STEPS)
        x = self.x.clone(memory_format=torch.channels_last) if channels_last else self.x
        return self.flips(torch.cat(list(map(attack, x.split(batch), self.y.split(batch)))))

    def foolbox(self) -> int:
        model = foolbox.PyTorchModel(self.net, (0, 1), self.device)
        attack = foolbox.attacks.LinfPGD(rel_stepsize=STEP_SIZE, steps=STEPS)
        return self.flips(attack(model, self.x, self.y, epsilons=self.eps)[1])

    def art(self) -> int:
        model = PyTorchClassifier(
            self.net,
            torch.nn.CrossEntropyLoss(),
            tuple(self.x.shape[1:]),
            10,
            clip_values=(0, 1),
            device_type="cpu" if self.device == "cpu" else "gpu",
        )
        attack = ProjectedGradientDescentPyTorch(
            model,
            eps=self.eps,
            eps_step=STEP_SIZE * self.eps,
            max_iter=STEPS,
            num_random_init=1,
            batch_size=ROWS,
            verbose=False,
        )
        x_adv = attack.generate(self.x.cpu().numpy(), self.y.cpu().numpy())
        return self.flips(torch.tensor(x_adv, device=self.device))

    def best_setting(self) -> Callable[..., int]:
        """Torchattacks at its fastest batch size and memory layout."""
        settings = [
            partial(self.torchattacks, batch, layout)
            for batch in (32, 64, 128, 256)
            for layout in (False, True)
        ]
        return min(settings, key=lambda run: common.timed(run)[1])


def measure(checkpoint: Checkpoint, data: Path, device: str, repeats: int) -> tuple[list[Any], Any]:
    peers, (model, threat) = Peers(checkpoint, data, device), common.load(checkpoint, data)
    x, y = jax.device_put(checkpoint.images(data, slice(ROWS)))
    attack = jrb.PGD(STEPS, step_size=STEP_SIZE)
    jitted = jax.jit(jrb.run)

    def ours(run: Callable[..., Any], seed: int = 0, **options: Any) -> int:
        result = run(attack, model, threat, x, y, key=jax.random.key(seed), **options)
        return int(result.success.sum())

    variants = {
        "all devices": partial(ours, jrb.run),
        "jit": partial(ours, jitted),
        "budget": partial(ours, jrb.run, until="budget"),
    }
    first_calls = {name: common.timed(run)[1] for name, run in variants.items()}
    libraries = {"torchattacks": peers.torchattacks, "Foolbox": peers.foolbox, "ART": peers.art}
    their_flips = [run() for run in libraries.values()]
    times = common.in_turn(variants | libraries | {"tuned": peers.best_setting()}, repeats)
    medians = {name: statistics.median(values) for name, values in times.items()}
    fastest = min(libraries, key=medians.__getitem__)
    ratios = [common.median_ratio(times[fastest], times[name]) for name in variants]
    ratios.append(common.median_ratio(times["tuned"], times["all devices"]))
    our_flips = [ours(jrb.run, seed) for seed in range(FLIP_SEEDS)]
    cells = [
        f"`{checkpoint.name}`",
        f"{fastest} {medians[fastest]:.2f} s",
        f"{medians['all devices']:.2f} s",
        *(f"{ratio:.2f}" for ratio in ratios),
        ", ".join(map(str, our_flips)),
        ", ".join(map(str, their_flips)),
        f"{max(first_calls[name] - medians[name] for name in variants):.1f} s",
    ]
    return cells, ratios


def main() -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    jrb.use_cpu_cores()
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    if (device == "cuda") != torch.cuda.is_available():
        parser.error("only one of JAX and PyTorch sees the GPU: install both with CUDA, or neither")
    common.print_hardware()
    common.print_header(
        "Checkpoint",
        "Fastest peer",
        "`run`",
        "Speed-up",
        "One device, under `jit`",
        '`until="budget"`',
        "Over the tuned peer",
        "Our flips, 3 keys",
        "Peers' flips",
        "Compile",
    )
    ratios = []
    for name in NAMES:
        cells, row = measure(CHECKPOINTS[name], arguments.data, device, arguments.repeats)
        common.print_row(cells)
        ratios.append(row)
    means = np.exp(np.log(ratios).mean(0))
    common.print_row(["Geometric mean", "", "", *(f"{mean:.2f}" for mean in means), "", "", ""])


if __name__ == "__main__":
    main()
