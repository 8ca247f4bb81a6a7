"""`Attack.replace` gives what the constructor would have."""

import equinox as eqx
import jax
import numpy as np
import optax
import pytest

import jaxrobust as jrb
from tests.models import KEY, linear

ADAM = optax.adam(0.1)


@pytest.mark.parametrize(
    ("given", "changes"),
    [
        ({}, {"step_size": 0.25}),
        ({}, {"optimiser": ADAM}),
        ({"decay": 1.0}, {"step_size": 0.25}),
        ({"step_size": 0.25}, {"step_size": None}),
        ({"step_size": 1.0, "decay": 0.5}, {"decay": None}),
        ({"optimiser": ADAM}, {"optimiser": None}),
        ({"history": True, "start": "clean"}, {"steps": 7, "restarts": 2}),
        ({"steps": 7}, {"history": True}),
    ],
)
def test_derived_settings_follow(given, changes):
    assert eqx.tree_equal(jrb.PGD(**given).replace(**changes), jrb.PGD(**given | changes))


def test_the_history_has_the_new_length():
    model, x, y = linear()
    attack = jrb.PGD(3, history=True).replace(steps=7)
    result = jrb.run(attack, model, jrb.Linf(0.1), x, y, key=KEY, until="budget")
    assert result.history.shape == (32, 1, 8)
    assert np.isfinite(result.history).all()


def test_settings_that_clash_are_refused():
    with pytest.raises(jrb.InputError, match="momentum"):
        jrb.PGD(momentum=0.5).replace(optimiser=ADAM)


def test_a_traced_attack_keeps_its_other_settings():
    changed = jax.jit(lambda attack: attack.replace(steps=7))(jrb.PGD(step_size=0.25))
    assert changed.settings() == jrb.PGD(7, step_size=0.25).settings()


class Warmed(jrb.MIM):
    warm_up: int

    def __init__(self, steps=40, step_size=0.125):
        super().__init__(steps, step_size=step_size)
        self.warm_up = int(steps) // 4


class InLevels(jrb.MIM):
    def __init__(self, steps=40, step_size=2):
        super().__init__(steps, step_size=step_size / 8)


@pytest.mark.parametrize("kind", [Warmed, InLevels])
def test_an_attack_of_ones_own(kind):
    assert eqx.tree_equal(kind(step_size=4).replace(steps=8), kind(8, step_size=4))
