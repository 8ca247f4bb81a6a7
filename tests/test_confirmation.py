"""A translation is checked against its original, which has the last word on every row."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrobust as jrb
from jaxrobust.models.model import Model, Translation
from tests.models import KEY, affine, boundary_distance, linear, linear_params, peer, splitting_eps

pytestmark = pytest.mark.integration

PLAIN, X, Y = linear(classes=3, rows=72)
DISTANCE = boundary_distance(PLAIN, X, Y, "Linf")
THREAT = jrb.Linf(splitting_eps(DISTANCE))
OPTIONS = {"key": KEY, "preset": "quick", "checks": False}


class Faulty(Translation):
    note = "It was translated."

    def __init__(self, fn, module):
        self.fn, self.module = fn, module

    def __call__(self, x):
        return self.fn(x)

    def current(self, model, x):
        return model

    def original(self):
        return jrb.from_numpy(self.module, vjp=lambda x, c: c @ linear_params(3)[0].T)


def module(x):
    return affine(linear_params(3), x)


def test_a_translation_that_differs_on_the_rows_gives_way_to_the_module():
    report = jrb.evaluate(Model(Faulty(lambda x: module(1 - x), module)), THREAT, X, Y, **OPTIONS)
    assert "original itself was attacked" in report.checks["translation"].finding
    np.testing.assert_array_equal(report.examples.success, THREAT.eps > DISTANCE)


def nearest_clean_row(x):
    return module(X[np.abs(x[:, None] - X).max(2).argmin(1)])


def test_a_success_that_the_module_does_not_share_does_not_count():
    model = Model(Faulty(module, nearest_clean_row))
    report = jrb.evaluate(model, THREAT, X, Y, **OPTIONS)
    assert report.checks["translation"].verdict == "pass"
    assert "in doubt" in report.checks["translation"].finding
    for examples in (report.examples, jrb.run(jrb.APGD(targets=2), model, THREAT, X, Y, key=KEY)):
        assert not examples.success.any()


def test_checks_that_were_waived_since_no_row_stood_withhold_if_the_module_leaves_some():
    model = Model(Faulty(module, nearest_clean_row))
    threat = jrb.Linf(1.01 * DISTANCE.max())
    report = jrb.evaluate(model, threat, X, Y, key=KEY, preset="quick")
    assert report.counts.n_survivors
    assert "the search was not checked" in report.checks["model"].finding
    assert not report.reportable


def blind_on_a_few_rows(x):
    """A copy that hardly moves near five flippable rows, which the translation check omits."""
    rows = [row for row in np.flatnonzero(THREAT.eps > DISTANCE) if row % (len(X) // 8)][:5]
    near = jnp.abs(x[:, None] - X[rows]).max(2) <= 1.01 * THREAT.eps
    clean = jnp.asarray(X[rows])[near.argmax(1)]
    return module(jnp.where(near.any(1, keepdims=True), clean + 1e-3 * (x - clean), x))


def test_rows_on_which_the_copy_is_wrong_are_searched_on_the_module():
    model = Model(Faulty(blind_on_a_few_rows, module))
    report = jrb.evaluate(model, THREAT, X, Y, **OPTIONS)
    assert report.checks["translation"].verdict == "pass"
    np.testing.assert_array_equal(report.examples.success, THREAT.eps > DISTANCE)
    assert jrb.verify(report, model).passed
    audited = jrb.audit(model, THREAT, X, Y, report.examples.x_adv)
    assert audited.counts == report.counts


def test_the_module_answers_an_oracle_s_queries():
    oracle = jrb.Oracle(Model(Faulty(lambda x: module(1 - x), module)), output="logits")
    report = jrb.evaluate_queries(oracle, THREAT, X, Y, key=KEY, budget=10)
    assert report.examples.clean_correct.all()


@pytest.mark.parametrize("noise", [0, 0.01])
@pytest.mark.slow
def test_a_pytorch_module_in_evaluate_and_in_a_jitted_sharded_measure(noise):
    torch = peer("torch")

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.w, self.b = (torch.nn.Parameter(torch.tensor(p)) for p in linear_params(3))

        def forward(self, x):
            return (x + noise * torch.randn_like(x) if noise else x) @ self.w + self.b

    model = jrb.from_torch(Net(), stochastic=bool(noise))
    report = jrb.evaluate(model, THREAT, X, Y, **OPTIONS)
    assert report.checks["translation"].verdict == "pass"
    assert report.examples.success[THREAT.eps - 2 * noise > DISTANCE].all()
    assert not report.examples.success[THREAT.eps < DISTANCE].any()
    if not noise:
        mesh = jax.make_mesh(
            (2,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")
        )
        x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("data")))
        measured = jax.jit(lambda m, x: jrb.measure(m, THREAT, x, Y, **OPTIONS))(
            model.current(x), x
        )
        assert measured.report(model).counts == report.counts
