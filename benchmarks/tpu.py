"""What the real TPU compiler says of our programs, for four v5e chips. No chip is needed.

    pip install --no-deps --target DIR 'libtpu==0.0.42.*'    # For jax 0.10.2.
    PYTHONPATH=DIR unshare -n python -m benchmarks.tpu DATA [CASE ...]

It must run with no network, because libtpu can ask a cloud metadata address for its topology.
Every figure but the time to compile is the compiler's estimate.
"""

import math
import os
import re
import socket
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxrobust as jrb
from benchmarks import common, large_models
from benchmarks.checkpoints import CHECKPOINTS
from examples.sharded_measure import evaluation
from jaxrobust.runtime.placement import Where, choose_placement

SETTINGS = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
}
COLLECTIVE = re.compile(r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute)[-a-z]*\(")
EPS, STEP_ROWS = 8 / 255, 256


def vit_b() -> jrb.Model:
    """ViT-B/16 (Dosovitskiy et al. 2021), with mean pooling, no biases, and weights of zero."""

    def apply(w: dict[str, Any], x: jax.Array) -> jax.Array:
        def block(h: jax.Array, w: dict[str, Any]) -> tuple[jax.Array, None]:
            heads = (jax.nn.standardize(h) @ w["qkv"]).reshape(*h.shape[:2], 3, 12, 64)
            mixed = jax.nn.dot_product_attention(*jnp.moveaxis(heads, 2, 0))
            h += mixed.reshape(h.shape) @ w["out"]
            return h + jax.nn.gelu(jax.nn.standardize(h) @ w["up"]) @ w["down"], None

        patches = x.reshape(-1, 14, 16, 14, 16, 3).swapaxes(2, 3).reshape(-1, 196, 768)
        h = jax.lax.scan(block, patches @ w["embed"] + w["position"], w["blocks"])[0]
        return jax.nn.standardize(h).mean(1) @ w["head"]

    zeros = partial(np.zeros, dtype=np.float32)
    sizes = {"qkv": (768, 2304), "out": (768, 768), "up": (768, 3072), "down": (3072, 768)}
    weights = {
        "embed": zeros((768, 768)),
        "position": zeros((196, 768)),
        "head": zeros((768, 1000)),
    }
    blocks = {name: zeros((12, *size)) for name, size in sizes.items()}
    return jrb.from_function(apply, weights | {"blocks": blocks})


def untrained(network: large_models.Network) -> jrb.Model:
    net = large_models.TorchLayers(network.architecture)
    net(network.images(2, 0, "cpu")[0])
    return network.in_jax(net)


def compile_for(chips: int, fn: Callable[..., Any], model: Any, shape: tuple[int, ...]) -> Any:
    """The compiled `fn(model, threat, x, y, key)`, and the seconds that compiling took."""
    mesh = Mesh(topologies.get_topology_desc("v5e:2x2", "tpu").devices[:chips], ("data",))

    def like(array: Any, *spec: str) -> jax.ShapeDtypeStruct:
        sharding = NamedSharding(mesh, PartitionSpec(*spec))
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

    rows = jax.ShapeDtypeStruct(shape, np.float32), jax.ShapeDtypeStruct(shape[:1], np.int32)
    model, threat, key = jax.tree.map(like, (model, jrb.Linf(EPS), jax.random.key(0)))
    x, y = (like(array, "data") for array in rows)
    return common.timed(lambda: jax.jit(fn).lower(model, threat, x, y, key).compile())


def whole_evaluation(name: str, model: jrb.Model, shape: tuple[int, ...]) -> None:
    compiled, seconds = compile_for(4, evaluation, model, shape)
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    moved = [
        [int(size) for size in sizes.split(",") if size]
        for result in COLLECTIVE.findall(compiled.as_text())
        for sizes in re.findall(r"\w\[([\d,]*)\]", result)
    ]
    shard = np.broadcast_to(np.float32(0), (shape[0] // 4, *shape[1:]))
    tile = choose_placement([model], shard, Where(devices=1)).tiling.accelerator
    images = sum(len(sizes) >= len(shape) - 1 and sizes[-3:] == list(shape[1:]) for sizes in moved)
    largest = max(moved, key=math.prod)
    common.print_row(
        [name, shape[0], tile, f"{seconds:.0f} s", f"{held / 2**30:.2f} GiB", largest, images]
    )


def heaviest_loop(compiled: Any) -> int:
    """The cycles in one round of the loop whose own operations cost the most, with its test."""
    text = compiled.as_text()
    cycles = {
        match[1]: sum(map(int, re.findall(r'"estimated_cycles":"(\d+)"', match[2])))
        for match in re.finditer(r"^%?([\w.-]+) \(.*?\{$(.*?)^\}", text, re.MULTILINE | re.DOTALL)
    }
    loops = re.findall(r"condition=%?([\w.-]+), body=%?([\w.-]+)", text)
    return max(cycles[condition] + cycles[body] for condition, body in loops)


def one_step() -> None:
    def bare(model: jrb.Model, threat: Any, x: Any, y: Any, key: Any) -> jax.Array:
        def step(_: Any, point: jax.Array) -> jax.Array:
            gradient = jax.grad(lambda p: jrb.cross_entropy(model(p), y).sum())(point)
            return jnp.clip(point + EPS / 4 * jnp.sign(gradient), x - EPS, x + EPS).clip(0, 1)

        return jax.lax.fori_loop(0, 40, step, x)

    def ours(model: jrb.Model, threat: Any, x: Any, y: Any, key: Any) -> jrb.AttackResult:
        return jrb.run(jrb.PGD(), model, threat, x, y, key=key, tile=STEP_ROWS)

    model = untrained(
        large_models.Network(partial(large_models.wide_resnet, blocks=1, width=4), 32)
    )
    shape = STEP_ROWS, 32, 32, 3
    plain, search = (heaviest_loop(compile_for(1, fn, model, shape)[0]) for fn in (bare, ours))
    print(
        f"\nWRN-10-4, {STEP_ROWS} rows: a bare PGD step is {plain:,} cycles, and ours {search:,}."
    )


def main() -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("cases", nargs="*", default=["ResNet-2B", "ResNet-50", "ViT-B", "step"])
    arguments = parser.parse_args()
    if any(name.startswith(("en", "eth", "wl")) for _, name in socket.if_nameindex()):
        parser.error("Run this without a network, under `unshare -n`.")
    os.environ.update(SETTINGS)
    jax.config.update("jax_platforms", "cpu")
    published = CHECKPOINTS["cifar10_resnet2b_linf"]
    cases = {
        "ResNet-2B": (lambda: common.load(published, arguments.data)[0], (4096, 32, 32, 3)),
        "ResNet-50": (lambda: untrained(large_models.LARGE["ResNet-50"]), (1024, 224, 224, 3)),
        "ViT-B": (vit_b, (1024, 224, 224, 3)),
    }
    titles = "Rows", "Tile", "Compiling", "Memory a chip", "Largest collective", "Of images"
    common.print_header("`measure`", *titles)
    for name in arguments.cases:
        if name == "step":
            one_step()
        else:
            whole_evaluation(name, cases[name][0](), cases[name][1])


if __name__ == "__main__":
    main()
