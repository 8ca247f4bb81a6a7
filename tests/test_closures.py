"""What a function closes over is part of the model, and what it only counts or logs is not."""

import dataclasses
import functools
import logging
import types

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxrobust as jrb
from jaxrobust.models.captured import Captured, definition
from tests.models import KEY, linear

MODEL, X, Y = linear()


def test_a_whole_number_in_a_dict_is_never_stale():
    config = {"shift": 0}
    model = jrb.from_function(lambda x: jnp.roll(MODEL(x), config["shift"], 1))
    assert jrb.run(jrb.FGSM(), model, jrb.Linf(0.0), X, Y, key=KEY).clean_correct.all()
    config["shift"] = 1
    assert not jrb.run(jrb.FGSM(), model, jrb.Linf(0.0), X, Y, key=KEY).clean_correct.any()


def test_nor_is_one_that_a_goal_reads():
    config = {"limit": 100}
    goal = jrb.Goal(jrb.margin, lambda z, y: jrb.margin(z, y) > config["limit"])
    for config["limit"], correct in ((100, 32), (-100, 0)):
        result = jrb.run(jrb.FGSM(), MODEL, jrb.Linf(0.0), X, Y, key=KEY, goal=goal)
        assert result.clean_correct.sum() == correct


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object = None


class Defence:
    def __init__(self):
        self._value, self.calls = None, 0

    def __call__(self, x):
        self.calls += 1
        return x, self._value


def in_a_nested_list():
    config = {"stages": [None]}
    return lambda x: config["stages"][0], functools.partial(config["stages"].__setitem__, 0)


def in_keywords():
    config = {}
    return lambda x: dict(**config), functools.partial(config.__setitem__, "value")


def in_an_attribute(holder):
    return lambda x: holder.value, functools.partial(setattr, holder, "value")


def in_the_model(as_method):
    defence = Defence()
    return defence.__call__ if as_method else defence, functools.partial(setattr, defence, "_value")


def behind_a_cache():
    function, put = in_keywords()
    cached = functools.lru_cache(maxsize=0)(lambda: function(None))
    return lambda x: cached(), put


HOLDERS = {
    "library wrapper": behind_a_cache,
    "nested list": in_a_nested_list,
    "keywords": in_keywords,
    "namespace": lambda: in_an_attribute(types.SimpleNamespace()),
    "slots": lambda: in_an_attribute(Slotted()),
    "callable object": lambda: in_the_model(False),
    "method": lambda: in_the_model(True),
}
VALUES = [1, 2, True, False, None, "a", "b", jnp.tanh, jnp.sin, lambda x: x, lambda x: -x, {1}, {2}]


@pytest.mark.parametrize("holder", HOLDERS)
def test_every_kind_of_setting_is_seen_wherever_it_is_held(holder):
    function, put = HOLDERS[holder]()
    seen, defined = set(), set()
    for value in VALUES:
        put(value)
        seen.add(Captured([function]))
        defined.add(repr(definition(function)))
        function(X)
        assert Captured([function]) in seen
    assert len(seen) == len(defined) == len(VALUES)


class Deepening:
    def __init__(self):
        self.depth, self.calls = 1, 0

    def deepen(self):
        self.depth += 1

    def count(self):
        self.calls += 1

    def __call__(self, x):
        self.count()
        return x * self.depth


def test_what_only_another_method_adds_to_is_a_setting():
    before = Captured([model := Deepening()])
    model(X)
    assert Captured([model]) == before
    model.deepen()
    assert Captured([model]) != before


def test_the_mode_of_a_module_is_seen():
    layer = nnx.BatchNorm(12, rngs=nnx.Rngs(0))
    training = Captured([function := lambda x: layer(x)])
    layer.eval()
    assert Captured([function]) != training


def test_counters_and_logs_compile_nothing_again():
    state, calls, shapes, log = {"calls": 0, "shift": 0}, [0], [], logging.getLogger(__name__)

    def function(x):
        state["calls"] += 1
        calls[0] += 1
        shapes.append(x.shape)
        log.debug("called")
        return np.roll(x, state["shift"])

    before = Captured([function])
    function(X)
    assert Captured([function]) == before
    state["shift"] = 1
    assert Captured([function]) != before
