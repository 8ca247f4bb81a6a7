"""APGD alone beside pyautoattack's, in all three norms: the flips of three seeds each."""

from pathlib import Path

import jax
from pyautoattack.autopgd_base import APGDAttack, APGDAttack_targeted

import jaxrobust as jrb
from benchmarks import common
from benchmarks.checkpoints import CHECKPOINTS, Checkpoint
from benchmarks.torch_checkpoints import to_torch, torch_network

SEEDS = range(3)
CASES = (
    ("mnist_madry_tiny", "Linf", 0.3, 300),
    ("mnist_madry_tiny", "L2", 1.5, 300),
    ("mnist_madry_tiny", "L1", 6.0, 200),
    ("cifar10_resnet2b_linf", "L1", 2.0, 64),
)


def measure(
    checkpoint: Checkpoint, data: Path, norm: str, eps: float, rows: int, targets: int
) -> None:
    model, (x, y) = common.load(checkpoint, data)[0], checkpoint.images(data, slice(rows))
    net, (images, labels) = torch_network(checkpoint, data), to_torch(x, y)
    correct = net(images).argmax(1) == labels

    def ours(seed: int) -> int:
        attack, threat = jrb.APGD(targets=targets), getattr(jrb, norm)(eps)
        return int(jrb.run(attack, model, threat, x, y, key=jax.random.key(seed)).success.sum())

    def theirs(seed: int) -> int:
        options = {"norm": norm, "eps": eps, "seed": seed, "use_largereps": norm == "L1"}
        if targets:
            attack = APGDAttack_targeted(net, n_target_classes=targets, device="cpu", **options)
        else:
            attack = APGDAttack(net, device="cpu", **options)
        return int((correct & (net(attack.perturb(images, labels)).argmax(1) != labels)).sum())

    flips = (", ".join(str(attack(seed)) for seed in SEEDS) for attack in (ours, theirs))
    common.print_row([f"`{checkpoint.name}`, {rows}", f"{norm} {eps:g}", targets, *flips])


def main() -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--norms", nargs="+", default=["Linf", "L2", "L1"])
    arguments = parser.parse_args()
    jrb.use_cpu_cores()
    common.print_hardware()
    common.print_header("Checkpoint, rows", "Threat", "Targets", "Our flips", "Peer's flips")
    for name, norm, eps, rows in CASES:
        for targets in (0, 2) if norm in arguments.norms else ():
            measure(CHECKPOINTS[name], arguments.data, norm, eps, rows, targets)


if __name__ == "__main__":
    main()
