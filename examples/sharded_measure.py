"""A whole evaluation as one jitted program, with the rows spread over all devices.

    python -m examples.sharded_measure DATA

`DATA` is the folder of checkpoints and images that docs/benchmarks.md describes.
"""

import argparse
from pathlib import Path

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxrobust as jrb
from benchmarks.checkpoints import CHECKPOINTS


@jax.jit
def evaluation(
    model: jrb.Model, threat: jrb.Threat, x: jax.Array, y: jax.Array, key: jax.Array
) -> jrb.Measurement:
    return jrb.measure(model, threat, x, y, key=key)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--checkpoint", choices=CHECKPOINTS, default="mnist_wong_kolter_linf01")
    parser.add_argument("--rows", type=int, default=500, help="a multiple of the devices")
    arguments = parser.parse_args()
    jrb.use_cpu_cores(2)  # This changes nothing where there is an accelerator.

    checkpoint = CHECKPOINTS[arguments.checkpoint]
    model = jrb.from_function(checkpoint.apply, checkpoint.weights(arguments.data))
    threat = getattr(jrb, checkpoint.norm)(checkpoint.eps)
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Auto,))
    rows = checkpoint.images(arguments.data, slice(arguments.rows))
    x, y = jax.device_put(rows, NamedSharding(mesh, PartitionSpec("data")))

    print(evaluation(model, threat, x, y, jax.random.key(0)).report(model))


if __name__ == "__main__":
    main()
