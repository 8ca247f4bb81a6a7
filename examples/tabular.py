"""How many survey answers must change before a network predicts the other vote?

    python -m examples.tabular

The data is the American National Election Studies' survey of 1996, which is in the public domain
and comes with statsmodels. It has continuous, integer, boolean and categorical columns.
"""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from statsmodels.datasets import anes96

import jaxrobust as jrb

PARTIES = ["democrat", "independent", "republican"]
SCALES = ["TVnews", "selfLR", "ClinLR", "DoleLR", "income"]
FROZEN = ["age", "graduate"]
TRAINING_ROWS = 544


def load() -> tuple[pd.DataFrame, pd.Series]:
    survey = anes96.load_pandas().data.sample(frac=1, random_state=0)
    frame = survey[[*SCALES, "age"]].astype(int)
    frame["logpopul"] = survey.logpopul
    frame["graduate"] = survey.educ >= 6
    frame["strong_partisan"] = survey.PID.isin([0, 6])
    party = pd.cut(survey.PID, [-1, 1, 4, 6], labels=PARTIES)
    return frame.join(pd.get_dummies(party)), survey.vote.astype(int)


def train(frame: pd.DataFrame, y: pd.Series) -> jrb.Model:
    """A network that takes the columns as they are, and standardises them itself."""
    x, labels = frame.to_numpy(np.float32), y.to_numpy()
    mean, std, optimiser = x.mean(0), x.std(0), optax.adamw(0.01, weight_decay=0.5)

    def network(params: Any, x: jax.Array) -> jax.Array:
        return jax.nn.relu((x - mean) / std @ params["in"] + params["bias"]) @ params["out"]

    def loss(params: Any) -> jax.Array:
        return jrb.cross_entropy(network(params, x), labels).mean()

    def step(_: int, carry: Any) -> Any:
        updates, state = optimiser.update(jax.grad(loss)(carry[0]), carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    rng = np.random.default_rng(0)
    shapes = {"in": (x.shape[1], 32), "bias": (32,), "out": (32, 2)}
    params = {name: jnp.float32(rng.normal(0, 0.2, shape)) for name, shape in shapes.items()}
    params, _ = jax.lax.fori_loop(0, 60, step, (params, optimiser.init(params)))
    return jrb.from_function(network, params)


def threats(frame: pd.DataFrame) -> dict[str, jrb.Threat]:
    lower, upper, names = frame.min().astype(float), frame.max().astype(float), frame.columns
    table: dict[str, Any] = {
        "bounds": (lower, upper),
        "levels": (upper - lower + 1).where(names != "logpopul", 0),
        "one_hot": [names.get_indexer(PARTIES)],
        "mask": ~names.isin(FROZEN),
    }
    return {
        "a change to any one answer": jrb.L0(1, **table),
        "changes that add up to 3": jrb.L1(3, **table),
        "changes of length 1.5": jrb.L2(1.5, **table),
        "a change of 1 to every answer": jrb.Linf(1, **table),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=400)
    parser.add_argument("--preset", default="standard")
    arguments = parser.parse_args()

    frame, y = load()
    model, key = train(frame[:TRAINING_ROWS], y[:TRAINING_ROWS]), jax.random.key(0)
    x, y = frame[TRAINING_ROWS:][: arguments.rows], y[TRAINING_ROWS:][: arguments.rows]
    for name, threat in threats(frame).items():
        report = jrb.evaluate(model, threat, x, y, key=key, preset=arguments.preset)
        pgd = jrb.run(jrb.PGD(100), model, threat, x, y, key=key)
        left = np.mean(pgd.clean_correct & ~pgd.success)
        print(f"The attacker may make {name}. PGD-100 alone leaves {left:.2%}.\n{report}")
        for row in np.flatnonzero(report.examples.success)[:1]:
            pair = [x.iloc[row].to_numpy(np.float32), report.examples.x_adv[row]]
            shown = pd.DataFrame(pair, ["clean", "adversarial"], frame.columns)
            print(shown.loc[:, shown.nunique() > 1], end="\n\n")


if __name__ == "__main__":
    main()
