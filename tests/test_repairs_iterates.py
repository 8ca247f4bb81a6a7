"""A purifier's loop is found however it is written, and its iterates give the derivative."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxrobust as jrb
from tests.models import KEY, affine, linear, linear_params, peer

PLAIN, X, Y = linear(classes=3)
PARAMS = linear_params(3)
STEPS, SIZE = 4, 0.0137
COEFFICIENTS = np.float32([1, -2, 0.5])


def head(z):
    return jnp.sin(affine(PARAMS, 3 * z))


def advance(z, size=SIZE):
    gradient = jax.grad(lambda z: jnp.sum((z - 0.1) ** 2))(z)
    return z - size * jnp.sign(gradient)


def in_python(x):
    for _ in range(STEPS):
        x = advance(x)
    return x


def as_offsets(x):
    def step(delta, _):
        z = x + delta
        return delta - SIZE * jnp.sign(z - 0.1), None

    return x + lax.scan(step, jnp.zeros_like(x), length=STEPS)[0]


def path(x, size=SIZE):
    return [x - n * size for n in range(STEPS + 1)]


def slope(fn, x=X):
    return jax.grad(lambda x: jnp.sum(fn(x) @ COEFFICIENTS))(x)


LOOPS = {
    "fori_loop": (lambda x: lax.fori_loop(0, STEPS, lambda _, z: advance(z), x), 1),
    "unrolled": (in_python, 1),
    "offsets in a scan": (as_offsets, 0),
}


@pytest.mark.parametrize("name", LOOPS)
def test_the_derivative_is_the_classifiers_mean_over_the_iterates(name):
    purify, first = LOOPS[name]
    model = jrb.from_function(lambda x: head(purify(x)))
    mended = jrb.repair(model, X, iterates=True)
    for x in (X, X[:1]):
        np.testing.assert_array_equal(mended(x), model(x))
        mean = np.mean([slope(head, z) for z in path(x)[first:]], axis=0)
        np.testing.assert_allclose(slope(mended, x), mean, atol=2e-3)
    assert np.abs(mean - slope(head, path(x)[-1])).max() > 0.1


def test_runs_that_share_a_batch_all_count():
    sizes = np.float32([SIZE, -SIZE / 2])

    def defence(x):
        runs = jax.vmap(lambda s: lax.fori_loop(0, STEPS, lambda _, z: advance(z, s), x))(sizes)
        return head(runs[1])

    mended = jrb.repair(jrb.from_function(lambda x: defence(x / 4 + 0.4)), 4 * X, iterates=True)
    near = [z for size in sizes for z in path(X + 0.4, size)[1:]]
    near = [z for z in near if np.abs(z - near[-1]).max() < 0.5 * X.std()]
    assert len(near) > STEPS
    expected = np.mean([slope(head, z) for z in near], axis=0) / 4
    np.testing.assert_allclose(slope(mended, 4 * X), expected, atol=2e-3)


def test_a_loop_in_pytorch_is_found():
    torch = peer("torch")
    w, b = map(torch.tensor, PARAMS)

    def defence(x):
        for _ in range(STEPS):
            with torch.enable_grad():
                z = x.detach().requires_grad_()
                (gradient,) = torch.autograd.grad(((z - 0.1) ** 2).sum(), z)
            x = z.detach() - SIZE * gradient.sign()
        return torch.sin(3 * x @ w + b)

    found = slope(jrb.repair(jrb.from_torch(defence), X, iterates=True))
    means = (np.mean([slope(head, z) for z in path(X)[first:]], axis=0) for first in (0, 1))
    assert min(np.abs(found - mean).max() for mean in means) < 2e-3


@pytest.mark.parametrize("stage", [lambda x: x, lambda x: jnp.round(16 * x) / 16])
def test_a_model_with_no_such_loop_is_refused(stage):
    with pytest.raises(jrb.InputError, match="iterates"):
        jrb.repair(jrb.from_function(lambda x: head(stage(x))), X, iterates=True)


@pytest.mark.slow
def test_evaluate_takes_the_iterates_where_the_gradient_at_the_result_misleads():
    """The purifier ends on a grid, and the classifier slopes the wrong way on its points."""

    def defence(w, x):
        grid = jnp.round(64 * x) / 64
        z = lax.fori_loop(0, 3, lambda n, _: grid + (2 - n) / 150, x)
        return affine(w, z) - jnp.sin(128 * np.pi * z) @ w[0] / (127 * np.pi)

    model, threat = jrb.from_function(defence, PARAMS), jrb.Linf(0.1)
    bpda = jrb.run(jrb.PGD(), jrb.repair(model, X, stage=True), threat, X, Y, key=KEY)
    report = jrb.evaluate(model, threat, X, Y, key=KEY, attacks=jrb.PGD(), checks=False)
    assert "iterates" in report.adaptations[0].action
    assert report.counts.n_flipped == report.counts.n_clean_correct > 2 * bpda.success.sum()
