"""Square beside pyautoattack's, and HopSkipJump beside Foolbox's, at equal queries."""

import statistics
from pathlib import Path

import foolbox
import jax
import numpy as np
import torch
from pyautoattack.square import SquareAttack

import jaxrobust as jrb
from benchmarks import common
from benchmarks.checkpoints import CHECKPOINTS, Checkpoint
from benchmarks.torch_checkpoints import PassCounter, to_torch, torch_network

SEEDS, SQUARE_QUERIES = range(3), 500
SQUARE_ROWS = {
    "mnist_trades_linf": 96,
    "mnist_wong_kolter_linf01": 256,
    "mnist_madry_tiny": 256,
    "cifar10_resnet2b_linf": 256,
    "cifar10_wong_l2": 256,
}
BOUNDARY_MODELS = ("mnist_wong_kolter_linf01", "mnist_madry_tiny", "cifar10_resnet2b_linf")
BOUNDARY_ROWS, BOUNDARY_STEPS = 32, 10


def square(checkpoint: Checkpoint, data: Path, rows: int) -> float:
    (model, threat), (x, y) = common.load(checkpoint, data), checkpoint.images(data, slice(rows))
    net, (images, labels) = torch_network(checkpoint, data), to_torch(x, y)
    correct = net(images).argmax(1) == labels

    def ours(seed: int) -> int:
        oracle, key = jrb.Oracle(model, output="logits"), jax.random.key(seed)
        # The peer's count leaves out the clean check, the starting point and the confirmation.
        report = jrb.evaluate_queries(oracle, threat, x, y, key=key, budget=SQUARE_QUERIES + 3)
        return report.counts.n_flipped

    def theirs(seed: int) -> int:
        attack = SquareAttack(
            net, checkpoint.norm, SQUARE_QUERIES, checkpoint.eps, seed=seed, device="cpu"
        )
        return int((correct & (net(attack.perturb(images, labels)).argmax(1) != labels)).sum())

    _, first = common.timed(lambda: ours(0))
    runs = [[common.timed(lambda f=f, s=s: f(s)) for f in (ours, theirs)] for s in SEEDS]
    flips, seconds = np.array(runs).T
    ratio = common.median_ratio(seconds[1], seconds[0])
    common.print_row(
        [
            f"`{checkpoint.name}`, {rows}",
            *(", ".join(f"{n:.0f}" for n in each) for each in flips),
            *(f"{statistics.median(each):.1f} s" for each in seconds),
            f"{ratio:.1f}x",
            f"{first - seconds[0, 0]:.1f} s",
        ]
    )
    return ratio


def hop_skip_jump(checkpoint: Checkpoint, data: Path) -> None:
    model, (x, y) = common.load(checkpoint, data)[0], checkpoint.images(data, slice(100))
    correct = np.flatnonzero(model(x).argmax(1) == y)[:BOUNDARY_ROWS]
    x, y, net = x[correct], y[correct], torch_network(checkpoint, data)
    (images, labels), counter = to_torch(x, y), PassCounter(net)
    torch.manual_seed(0)
    # Foolbox gives up on a whole batch if noise fools the model on too few rows. So it is handed
    # a start of another class, free of charge.
    starts = torch.stack([images[labels != label][0] for label in labels])
    found = foolbox.attacks.HopSkipJumpAttack(steps=BOUNDARY_STEPS).run(
        foolbox.PyTorchModel(net, (0, 1), "cpu"), images, labels, starting_points=starts
    )
    queries = counter.passes // len(x)
    theirs = (found - images).flatten(1).norm(dim=1)
    theirs[net(found).argmax(1) == labels] = np.inf

    def ours(attack: jrb.HopSkipJump) -> float:
        options = {"key": jax.random.key(0), "budget": queries, "attack": attack}
        report = jrb.evaluate_queries(
            jrb.Oracle(model, output="labels"), jrb.L2(0.0), x, y, **options
        )
        return float(np.median(report.examples.closest))

    medians = ours(jrb.HopSkipJump()), ours(jrb.HopSkipJump(probes=100)), np.median(theirs.numpy())
    common.print_row([f"`{checkpoint.name}`", queries, *(f"{median:.3f}" for median in medians)])


def main() -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--only", choices=["square", "hop-skip-jump"])
    arguments = parser.parse_args()
    jrb.use_cpu_cores()
    common.print_hardware()
    if arguments.only != "hop-skip-jump":
        common.print_header(
            "Square, rows", "Our flips", "Peer's flips", "Ours", "Peer", "Speed-up", "Compile"
        )
        ratios = [
            square(CHECKPOINTS[name], arguments.data, rows) for name, rows in SQUARE_ROWS.items()
        ]
        print(f"\nGeometric mean: {np.exp(np.log(ratios).mean()):.1f}x faster\n")
    if arguments.only != "square":
        common.print_header(
            "HopSkipJump, median L2", "Queries", "Ours", "With `probes=100`", "Foolbox"
        )
        for name in BOUNDARY_MODELS:
            hop_skip_jump(CHECKPOINTS[name], arguments.data)


if __name__ == "__main__":
    main()
