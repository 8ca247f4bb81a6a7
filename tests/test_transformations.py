"""`run` composes with jit, vmap, grad, sharding and export, and batching changes nothing."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxrobust as jrb
from tests.models import (
    KEY,
    affine,
    cnn,
    compilations,
    convnet,
    linear,
    linear_params,
    noisy_affine,
)

pytestmark = pytest.mark.integration

WEAK = jrb.PGD(2, 6, step_size=0.3, history=True)
THREAT = jrb.Linf(0.06)


def assert_same(result, expected):
    chex.assert_trees_all_close(*jax.device_get((result, expected)), atol=1e-5)


@pytest.fixture(scope="module")
def case():
    model, x, y = linear(classes=4)
    y[3] = (y[3] + 1) % 4
    result = jrb.run(WEAK, model, THREAT, x, y, key=KEY)
    assert 0 < result.success.sum() < 31
    return model, x, y, result


@pytest.mark.parametrize(("tile", "devices"), [(1, 1), (5, 2), (64, 1)])
def test_the_tile_and_the_devices_change_nothing(case, tile, devices):
    model, x, y, expected = case
    assert_same(jrb.run(WEAK, model, THREAT, x, y, key=KEY, tile=tile, devices=devices), expected)


def test_the_accelerators_path_gives_the_same_result(case, monkeypatch):
    model, x, y, expected = case
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, cpu, default: default(*args))
    assert_same(jax.jit(lambda: jrb.run(WEAK, model, THREAT, x, y, key=KEY, tile=13))(), expected)


@pytest.mark.parametrize("stochastic", [False, True])
def test_a_row_has_the_same_result_in_any_batch(stochastic):
    model, x, y = linear(classes=4)
    if stochastic:
        model = jrb.from_function(noisy_affine, linear_params(4), stochastic=True)
    whole = jrb.run(WEAK, model, THREAT, x, y, key=KEY)
    for rows in (np.array([7]), np.array([30, 2, 11])):
        part = jrb.run(WEAK, model, THREAT, x[rows], y[rows], key=KEY, row_ids=rows)
        assert_same(part, jax.tree.map(lambda leaf, rows=rows: leaf[rows], whole))


def test_jit_and_vmap_give_the_eager_result(case):
    model, x, y, expected = case
    radii = jnp.array([0.0, 0.06])
    swept = jax.jit(jax.vmap(lambda eps: jrb.run(WEAK, model, jrb.Linf(eps), x, y, key=KEY)))(radii)
    assert not swept.success[0].any()
    assert_same(jax.tree.map(lambda leaf: leaf[1], swept), expected)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_under_jit_sharded_rows_are_never_gathered(case, axis_type):
    model, x, y, expected = case
    mesh = jax.make_mesh((2,), ("data",), (axis_type,), devices=jax.devices("cpu"))
    x, y = jax.device_put((x, y), NamedSharding(mesh, PartitionSpec("data")))
    compiled = (
        jax.jit(lambda x, y: jrb.run(WEAK, model, THREAT, x, y, key=KEY)).lower(x, y).compile()
    )
    assert "all-gather" not in compiled.as_text()
    assert_same(compiled(x, y), expected)


def test_under_jit_bad_rows_are_flagged_and_the_rest_go_on(case):
    model, x, y, expected = case
    x, y = x.copy(), y.copy()
    x[0, 0], x[1, 0], y[2] = np.nan, 2, 4
    result = jax.jit(jrb.run)(WEAK, model, THREAT, x, y, key=KEY)
    assert (result.status[:3] == jrb.Status.INVALID_INPUT).all()
    np.testing.assert_array_equal(result.status[3:], expected.status[3:])
    np.testing.assert_allclose(result.x_adv[3:], expected.x_adv[3:], atol=1e-6)
    # They were not attacked, so nothing that is computed from them may look as if they were.
    assert np.isnan(model(result.x_adv)[:3]).all()
    assert np.isnan([result.loss[:3], result.distance[:3]]).all()


def test_it_compiles_once_for_any_weights_eps_settings_and_key():
    def attack(seed):
        _, x, y = linear(seed=seed)
        model = jrb.from_function(affine, linear_params(seed=seed))
        pgd = jrb.PGD(5 + seed, 1 + seed, step_size=0.5 + seed, start=["clean", "uniform"][seed])
        options = {"key": jax.random.key(seed), "until": ["success", "budget"][seed]}
        jrb.run(pgd, model, jrb.Linf([1, np.float64(0.1)][seed]), x, y, **options)

    attack(0)
    with compilations() as seen:
        attack(1)
    assert not seen


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_core_lowers_for_accelerators_with_their_own_convolutions(platform):
    model, x, y = cnn(rows=256)

    def core(params, x, y, key):
        stage = jrb.bpda(lambda x: jnp.round(x * 16) / 16)
        model = jrb.from_function(lambda w, x: convnet(w, stage(x)), params)
        result = jrb.run(jrb.PGD(), model, jrb.L2(0.5), x, y, key=key)
        noisy = jrb.eot(
            lambda x, key: jrb.margin(model(x + jax.random.normal(key, x.shape)), y), 20
        )
        errors = jrb.gradient_errors(model, x[:4], y[:4], key=key).relative_error
        return result.x_adv, noisy(x, key), errors

    text = export.export(jax.jit(core), platforms=[platform])(
        model.weights, x, y, KEY
    ).mlir_module()
    assert "select_and_scatter" in text
    assert "optimization_barrier" not in text
    assert "tensor<256x12x12x8xf32>" in text


def test_a_training_step_reaches_plain_pgds_loss_and_its_gradient():
    model, x, y = cnn()
    eps, steps = 0.03, 7

    def loss_at(params, x):
        return jrb.cross_entropy(convnet(params, x), y).mean()

    def ours(params):
        closure = jrb.from_function(lambda x: convnet(params, x))
        attack = jrb.PGD(steps, step_size=0.25, start="clean")
        found = jrb.run(attack, closure, jrb.Linf(eps), x, y, key=KEY, until="budget")
        return loss_at(params, found.x_adv), found.x_adv

    plain, ascent = x, jax.jit(jax.grad(loss_at, 1))
    for _ in range(steps):
        plain = plain + eps / 4 * np.sign(ascent(model.weights, plain))
        plain = np.clip(plain, np.maximum(x - eps, 0), np.minimum(x + eps, 1))
    (loss, x_adv), gradient = jax.jit(jax.value_and_grad(ours, has_aux=True))(model.weights)
    assert loss >= loss_at(model.weights, plain) - 1e-4
    chex.assert_trees_all_close(gradient, jax.grad(loss_at)(model.weights, x_adv), atol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("attack", [jrb.APGD(targets=2), jrb.NES(500)], ids=lambda a: a.name)
def test_64_bit_mode_keeps_the_inputs_dtype(attack, dtype):
    model, x, y = linear(classes=4)
    with jax.enable_x64(True):
        result = jrb.run(attack, model, jrb.L2(1.0), x.astype(dtype), y, key=KEY)
        assert result.x_adv.dtype == dtype
        assert result.success.all()


def test_it_runs_inside_the_callers_own_shard_map(case):
    model, x, y, expected = case
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,), devices=jax.devices("cpu"))

    def attack(check_vma):
        def local(x, y, ids):
            return jrb.run(WEAK, model, THREAT, x, y, key=KEY, row_ids=ids)

        specs = dict.fromkeys(("in_specs", "out_specs"), PartitionSpec("data"))
        return jax.jit(jax.shard_map(local, mesh=mesh, check_vma=check_vma, **specs))(
            x, y, np.arange(32)
        )

    assert_same(attack(check_vma=False), expected)
    with pytest.raises(jrb.InputError, match="check_vma=False"):
        attack(check_vma=True)
