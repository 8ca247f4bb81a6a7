"""The interpreter against JAX itself: rules reach every step, and change nothing else."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxrobust.program import Program, RuleSet, rewritten
from jaxrobust.program.interpreter import equations, evaluate

X = jnp.array([0.5, 1.5, 2.5])
COSINES = RuleSet(lambda step, at: [jnp.cos(*at.read(step.inputs))] if step.name == "sin" else None)


def counted(f, x):
    return lax.while_loop(lambda c: c[0] < x + f(x), lambda c: (c[0] + 1, f(c[1])), (0.0, x))[1]


CONSTRUCTS = {
    "jit": lambda f, x: jax.jit(f)(x),
    "remat": lambda f, x: jax.checkpoint(f)(x),
    "scan": lambda f, x: lax.scan(lambda c, s: (f(c) + s, c * x), 0.0, x, reverse=True),
    "switch": lambda f, x: lax.switch(x.argmax(), [jnp.exp, jnp.negative, f], x),
    "while": lambda f, x: counted(f, x[2]),
    "vmapped while": lambda f, x: jax.vmap(lambda value: counted(f, value))(x),
    "nested": lambda f, x: lax.map(lambda v: lax.cond(v > 1, lambda: counted(f, v), x.sum), x),
    "with a key": lambda f, x: lax.scan(
        lambda key, v: (jax.random.fold_in(key, 1), f(v) * jax.random.uniform(key)),
        jax.random.key(0),
        x,
    )[1],
}


@pytest.mark.parametrize("name", CONSTRUCTS)
def test_a_rule_acts_as_if_the_source_had_been_edited(name):
    found = jax.jit(rewritten(lambda x: CONSTRUCTS[name](jnp.sin, x), COSINES))(X)
    expected = jax.jit(lambda x: CONSTRUCTS[name](jnp.cos, x))(X)
    jax.tree.map(np.testing.assert_array_equal, found, expected)


def test_a_custom_derivative_is_closed_to_rules_and_a_remat_is_kept():
    doubled = jax.custom_jvp(jnp.sin)
    doubled.defjvp(lambda primals, tangents: (doubled(*primals), 2 * tangents[0]))
    fn = rewritten(jax.checkpoint(lambda x: doubled(x)), COSINES)
    assert jax.value_and_grad(fn)(X[0]) == (jnp.sin(X[0]), 2)
    assert "remat2" in {eqn.primitive.name for eqn in equations(jax.make_jaxpr(fn)(X))}


def test_what_a_loop_carries_varies_only_if_the_input_ever_reaches_it():
    def shift(x):
        def step(carry, _):
            count, first, _ = carry
            return (count + 1, x, first), None

        return lax.scan(step, (0, jnp.zeros(3), jnp.zeros(3)), length=3)[0]

    _, body = Program.of(jax.make_jaxpr(shift)(X)).programs()
    assert [value.varies for value in body.inputs] == [False, True, True]


EXPOSED = {
    "scan": (lambda x: lax.map(lambda v: jnp.sin(v) + 1, x), np.sin(X)),
    "while": (
        lambda x: lax.while_loop(lambda c: c < 2, lambda c: jnp.sin(c) + c, x[1]),
        np.sin(1.5),
    ),
    "taken": (lambda x: lax.cond(x[0] > 0, lambda: jnp.sin(x).sum(), x.sum), np.sin(X)),
    "not taken": (lambda x: lax.cond(x[0] < 0, lambda: jnp.sin(x).sum(), x.sum), np.zeros(3)),
}


@pytest.mark.parametrize("name", EXPOSED)
def test_a_value_within_a_body_can_be_brought_out(name):
    fn, expected = EXPOSED[name]
    program = Program.of(jax.make_jaxpr(fn)(X))
    ((body, sine),) = [(b, s) for b in program.programs() for s in b.steps if s.name == "sin"]
    exposed = program.expose(body, *sine.outputs)
    values = evaluate(program, [X], RuleSet())
    np.testing.assert_allclose(values[exposed], expected, rtol=1e-6)
    np.testing.assert_allclose(values[program.outputs[0]], fn(X), rtol=1e-6)
