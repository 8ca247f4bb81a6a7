"""`perturb` beside a hand-written loop, and in a training step beside torchattacks.

Each takes a uniform random start, and 10 sign steps of eps / 4 on cross-entropy, on 128 rows.
"""

import itertools
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torchattacks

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
ROWS, STEPS, STEP_SIZE, LEARNING_RATE = 128, 10, 0.25, 1e-3


def by_hand(loss: Any, eps: float, x: Any, key: Any, size: Any) -> Any:
    def step(_: Any, point: Any) -> Any:
        moved = point + size * eps * jnp.sign(jax.grad(lambda x: loss(x).sum())(point))
        return jnp.clip(jnp.clip(moved, x - eps, x + eps), 0, 1)

    start = jnp.clip(x + jax.random.uniform(key, x.shape, minval=-eps, maxval=eps), 0, 1)
    return jax.lax.fori_loop(0, STEPS, step, start)


def by_perturb(loss: Any, eps: float, x: Any, key: Any, size: Any) -> Any:
    return jrb.perturb(jrb.PGD(STEPS, step_size=size), loss, jrb.Linf(eps), x, key=key)


def dense(layers: Any, x: Any) -> Any:
    x = x.reshape(len(x), -1)
    for weights in layers[:-1]:
        x = jax.nn.relu(x @ weights)
    return x @ layers[-1]


def compare(name: str, apply: Any, weights: Any, eps: float, x: Any, y: Any, sizes: Any) -> None:
    """With several step sizes, each search is vmapped over them."""

    def program(search: Callable[..., Any]) -> Callable[..., Any]:
        def one(weights: Any, x: Any, key: Any, size: Any) -> Any:
            return search(lambda x: jrb.cross_entropy(apply(weights, x), y), eps, x, key, size)

        return jax.vmap(one, (None, None, None, 0)) if np.ndim(sizes) else one

    arguments = *jax.device_put((weights, x)), jax.random.key(0), jnp.asarray(sizes)
    runs, compiling, losses = {}, {}, {}
    for label, search in (("hand", by_hand), ("ours", by_perturb)):
        lowered = jax.jit(program(search))
        compiled, compiling[label] = common.timed(lambda f=lowered: f.lower(*arguments).compile())
        runs[label] = lambda compiled=compiled: compiled(*arguments)
        found = runs[label]().reshape(-1, *x.shape)
        losses[label] = np.mean([jrb.cross_entropy(apply(weights, each), y) for each in found])
    times = common.in_turn(runs, 15 if apply is dense else 3)
    common.print_row(
        [
            name,
            *(f"{1000 * statistics.median(each):.0f} ms" for each in times.values()),
            f"{common.median_ratio(times['ours'], times['hand']):.2f}",
            " and ".join(f"{seconds:.2f} s" for seconds in compiling.values()),
            " and ".join(f"{loss:.3f}" for loss in losses.values()),
        ]
    )


def training_speed_up(checkpoint: Checkpoint, data: Path) -> float:
    """One step of SGD on the attack's points."""
    x, y = checkpoint.images(data, slice(ROWS))

    @jax.jit
    def ours(weights: Any, x: Any, key: Any) -> Any:
        def objective(weights: Any) -> Any:
            def loss(x: Any) -> Any:
                return jrb.cross_entropy(checkpoint.apply(weights, x), y)

            return loss(by_perturb(loss, checkpoint.eps, x, key, STEP_SIZE)).mean()

        gradient = jax.grad(objective)(weights)
        return jax.tree.map(lambda weight, slope: weight - LEARNING_RATE * slope, weights, gradient)

    net = torch_network(checkpoint, data).requires_grad_()
    optimiser = torch.optim.SGD(net.parameters(), LEARNING_RATE)
    attack = torchattacks.PGD(net, checkpoint.eps, STEP_SIZE * checkpoint.eps, STEPS)
    images, labels = to_torch(x, y)

    def theirs() -> None:
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(net(attack(images, labels)), labels).backward()
        optimiser.step()

    mesh = jax.make_mesh((jax.device_count(),), ("rows",), (jax.sharding.AxisType.Auto,))
    weights = jax.device_put(checkpoint.weights(data), jax.NamedSharding(mesh, jax.P()))
    arguments = (
        weights,
        jax.device_put(x, jax.NamedSharding(mesh, jax.P("rows"))),
        jax.random.key(0),
    )
    steps = {"theirs": theirs, "ours": lambda: ours(*arguments)}
    common.in_turn(steps, 1)
    times = common.in_turn(steps, 5)
    ratio = common.median_ratio(*times.values())
    cells = (f"{1000 * statistics.median(each):.0f} ms" for each in times.values())
    common.print_row([f"`{checkpoint.name}`", *cells, f"{ratio:.2f}x"])
    return ratio


def main() -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--only", choices=["dense", "convolutions", "training"])
    parser.add_argument("--cores", action="store_true", help="shard a training step's rows by core")
    arguments = parser.parse_args()
    if arguments.cores:
        jrb.use_cpu_cores()
    data, only = arguments.data, arguments.only
    common.print_hardware()
    titles = "By hand", "`perturb`", "Time, ours over its", "Compiling", "Mean loss"
    common.print_header("Network", *titles)
    if only in (None, "dense"):
        rng = np.random.default_rng(0)
        shapes = itertools.pairwise((784, 300, 300, 10))
        layers = [np.float32(rng.normal(0, (2 / a) ** 0.5, (a, b))) for a, b in shapes]
        x, y = CHECKPOINTS[NAMES[0]].images(data, slice(ROWS))
        jax.jit(jax.grad(lambda x: dense(layers, x).sum()))(x)  # The compiler's first use is slow.
        compare("Dense", dense, layers, 0.1, x, y, STEP_SIZE)
        compare("Dense, 16 step sizes", dense, layers, 0.1, x, y, np.linspace(0.1, 1, 16))
    checkpoints = [CHECKPOINTS[name] for name in NAMES]
    for checkpoint in checkpoints if only in (None, "convolutions") else []:
        given = checkpoint.apply, checkpoint.weights(data), checkpoint.eps
        compare(f"`{checkpoint.name}`", *given, *checkpoint.images(data, slice(ROWS)), STEP_SIZE)
    if only in (None, "training"):
        common.print_header("A training step", "torchattacks", "`perturb`", "Speed-up")
        ratios = [training_speed_up(checkpoint, data) for checkpoint in checkpoints]
        common.print_row(["Geometric mean", "", "", f"{statistics.geometric_mean(ratios):.2f}x"])


if __name__ == "__main__":
    main()
