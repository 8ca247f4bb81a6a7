"""Endpoint runs that stop midway. `tests/paid` has their folders, as the first release left them.

`python -m tests.make_paid FOLDER` makes them. Every later release must go on with those.
"""

import sys
from pathlib import Path

import jaxrobust as jrb
from tests.models import KEY, affine, linear, linear_params

FOLDER = Path(__file__).parent / "paid"
MODEL, X, Y = linear(classes=3, rows=4)
THREAT = jrb.Linf(0.02)
CALLS_BEFORE_THE_OUTAGE = 3
CANARIES = 2


def queries(oracle, **options):
    goal = jrb.Goal(lambda out, y: jrb.margin(out, y), lambda out, y: out.argmax(1) != y)
    return jrb.evaluate_queries(oracle, THREAT, X, Y, goal=goal, **options)


def transfer(oracle, **options):
    return jrb.evaluate_transfer(oracle, MODEL, THREAT, X, Y, **{"steps": 4} | options)


RUNS = {"queries": queries, "transfer": transfer}


def run(name, folder, calls=None, **options):
    """The report, and the size of each call that was answered. Those after `calls` fail."""
    answered = []

    def endpoint(x):
        if len(answered) == calls:
            raise ConnectionError
        answered.append(len(x))
        return affine(linear_params(3), x)

    oracle = jrb.Oracle(endpoint, output="logits")
    policy = jrb.QueryPolicy(retries=0, canaries=CANARIES)
    report = RUNS[name](oracle, key=KEY, budget=8, policy=policy, folder=folder, **options)
    return report, answered


if __name__ == "__main__":
    for name in RUNS:
        run(name, Path(sys.argv[1], name), CALLS_BEFORE_THE_OUTAGE)
