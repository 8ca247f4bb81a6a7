"""The `jaxrobust` command."""

import argparse
import sys
from collections.abc import Sequence
from importlib import metadata

from jaxrobust.demo import run_demo
from jaxrobust.engine.devices import use_cpu_cores
from jaxrobust.errors import InputError

_BAD_INPUT = 2


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="jaxrobust", description="Tell whether a robustness number can be trusted."
    )
    parser.add_argument("--version", action="version", version=metadata.version("jaxrobust"))
    commands = parser.add_subparsers(required=True, metavar="command")
    demo = commands.add_parser(
        "demo", help="evaluate a sound model, and one with a hidden gradient"
    )
    demo.set_defaults(command=run_demo)
    command = parser.parse_args(arguments).command
    try:
        use_cpu_cores()
        command()
    except InputError as error:
        print(f"jaxrobust: {error}", file=sys.stderr)
        return _BAD_INPUT
    return 0
