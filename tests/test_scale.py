"""Data in any form, on any devices, gives the single-device result."""

import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxrobust as jrb
from jaxrobust.core import search
from jaxrobust.host.folder import Folder
from jaxrobust.runtime.tiles import choose_tiling
from jaxrobust.stages.cohorts import COHORT
from tests.models import KEY, affine, boundary_distance, cnn, linear, peer, splitting_eps

pytestmark = pytest.mark.integration

MODEL, X, Y = linear(classes=3, rows=72)
THREAT = jrb.Linf(0.02)

SPREAD = """
import sys, jax
from dataclasses import replace
folder, processes, number, address = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_num_cpu_devices", 4 // processes)
if processes > 1:
    jax.distributed.initialize(
        address, processes, number, coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
from tests.test_scale import evaluate, evaluate_with_sharded_weights, jrb, Y
first, again = (evaluate(devices=jax.devices(), folder=folder) for _ in range(2))
assert replace(first, seconds=None).details() == replace(again, seconds=None).details()
if processes > 1:
    assert evaluate_with_sharded_weights().robust_accuracy == first.counts.n_survivors / len(Y)
    try:
        evaluate(devices=jax.devices(), y=(Y + number) % 3)
    except jrb.InputError as error:
        print(error)
"""


def evaluate(x=X, y=Y, **options):
    return jrb.evaluate(MODEL, THREAT, x, y, key=KEY, **({"checks": False} | options))


def evaluate_with_sharded_weights():
    """No host holds all of them."""
    mesh = jax.make_mesh((2, 2), ("model", "data"), (AxisType.Auto,) * 2)
    weights = tuple(
        jax.make_array_from_callback(w.shape, NamedSharding(mesh, spec), w.__getitem__)
        for w, spec in zip(MODEL.weights, (PartitionSpec("model"), PartitionSpec()), strict=True)
    )
    return jrb.evaluate(jrb.from_function(affine, weights), THREAT, X, Y, key=KEY, preset="quick")


def assert_same(report, expected):
    np.testing.assert_array_equal(report.examples.status, expected.examples.status)
    np.testing.assert_allclose(report.examples.loss, expected.examples.loss, atol=1e-5)


@pytest.fixture(scope="module")
def expected():
    return evaluate(devices=1)


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.slow
def test_four_devices_in_one_process_and_in_two(expected, tmp_path, processes):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-c", SPREAD, tmp_path, str(processes)]
    running = [
        subprocess.Popen([*command, str(n), address], stdout=subprocess.PIPE, text=True)
        for n in range(processes)
    ]
    try:
        printed = [process.communicate(timeout=300)[0] for process in running]
    finally:
        for process in running:
            process.kill()
    assert [process.returncode for process in running] == [0] * processes
    assert processes == 1 or all("hosts differ in: data" in text for text in printed)
    report = jrb.load(tmp_path)
    assert len(report.provenance.devices) == 4
    assert_same(report, expected)


def test_memory_maps_and_batches(expected, tmp_path):
    np.save(tmp_path / "x.npy", X)
    xs, ys = np.split(X, [64]), np.split(Y, [64])
    for x, y in [
        (np.load(tmp_path / "x.npy", mmap_mode="r"), Y),
        (zip(xs, ys, strict=True), None),
        (list(zip(xs, ys, strict=True)), None),
        (iter(xs), Y),
        (xs, ys),
        (xs, Y),
        (list(X), Y),
    ]:
        assert_same(evaluate(x, y, devices=1), expected)
    for x, y, message in [
        (iter([]), None, "only once"),
        (iter(xs), None, "y is missing"),
        (iter([X, X[:, :3]]), Y, "different shapes"),
    ]:
        with pytest.raises(jrb.InputError, match=message):
            evaluate(x, y)


def test_tensors_and_a_data_loader(expected):
    torch = peer("torch")
    x, y = torch.tensor(X), torch.tensor(Y)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), batch_size=50)
    assert_same(evaluate(x, y, devices=1), expected)
    assert_same(evaluate(loader, None, devices=1), expected)


@pytest.mark.slow
def test_the_devices_hold_one_block_at_a_time_and_the_result_is_the_same(monkeypatch):
    x, y, ids = (
        np.tile(X, (4, 1)),
        np.tile(Y, 4),
        np.arange(288) // 72 * COHORT + np.arange(288) % 72,
    )
    whole, sizes, run_pool = evaluate(x, y, row_ids=ids, checks=True), set(), search.run_pool

    def watched(placement, scorer, terms, rows, jobs):
        sizes.add(len(rows.x))
        return run_pool(placement, scorer, terms, rows, jobs)

    monkeypatch.setattr(search, "run_pool", watched)
    monkeypatch.setattr("jaxrobust.host.blocks.BLOCK_BYTES", 1)
    streamed = evaluate(x, y, row_ids=ids, checks=True)
    assert sizes == {72}
    assert_same(streamed, whole)
    assert streamed.robust_accuracy == whole.robust_accuracy
    searches = (
        [(a.name, a.rows, a.new_flips) for a in report.attacks if not a.name.startswith("check")]
        for report in (streamed, whole)
    )
    assert next(searches) == next(searches)

    idle = evaluate(x, y, row_ids=ids, checks=True, attacks=jrb.PGD(0, start="clean"))
    strongest = next(a for a in idle.attacks if a.name == "check: 20 more steps")
    assert strongest.rows == len(x)


@pytest.mark.parametrize(
    "error",
    [
        jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory"),
        jax.errors.JaxRuntimeError("UNKNOWN: CUDNN_STATUS_ALLOC_FAILED"),
        ValueError("RESOURCE_EXHAUSTED: Error allocating device buffer"),
    ],
)
def test_tiles_follow_the_memory_and_back_off_when_it_runs_out(expected, monkeypatch, error):
    model, x, _ = cnn()
    narrow, wide = (choose_tiling(model, x, memory).accelerator for memory in (1 << 22, 1 << 24))
    assert wide == 4 * narrow
    run_pool = search.run_pool

    def cramped(placement, *arguments):
        if placement.tile > 2:
            raise error
        return run_pool(placement, *arguments)

    monkeypatch.setattr(search, "run_pool", cramped)
    assert_same(evaluate(tile=16), expected)
    found = jrb.run(jrb.PGD(), MODEL, THREAT, X, Y, key=KEY, tile=8)
    assert 0 < found.success.sum() <= expected.counts.n_flipped


def test_an_eager_run_leaves_sharded_images_where_they_are(monkeypatch):
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,), devices=jax.devices("cpu"))
    x = jax.device_put(X, NamedSharding(mesh, PartitionSpec("data")))
    fetched, value = [], type(x)._value
    monkeypatch.setattr(
        type(x), "_value", property(lambda a: (fetched.append(a.shape), value.fget(a))[1])
    )
    result = jrb.run(jrb.PGD(), MODEL, THREAT, x, Y, key=KEY)
    assert X.shape not in fetched
    assert result.x_adv.sharding.is_equivalent_to(x.sharding, 2)
    np.asarray(result.x_adv)
    assert X.shape in fetched
    with pytest.raises(jrb.InputError, match="3 classes"):
        jrb.run(jrb.PGD(), MODEL, THREAT, x, np.where(np.arange(72) == 70, 3, Y), key=KEY)


def test_a_model_that_shards_its_rows_on_a_mesh_of_its_own(expected):
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,))
    by_rows = NamedSharding(mesh, PartitionSpec("data"))

    def apply(params, x):
        return affine(params, jax.lax.with_sharding_constraint(x, by_rows))

    model = jrb.from_function(apply, MODEL.weights)
    report = jrb.evaluate(model, THREAT, X, Y, key=KEY)
    assert report.reportable
    np.testing.assert_array_equal(report.examples.success, expected.examples.success)
    found = jrb.run(jrb.APGD(10, targets=2), model, THREAT, X, Y, key=KEY)
    np.testing.assert_array_equal(found.success, expected.examples.success)


def test_a_journal_is_about_the_size_of_x_and_is_removed_at_the_end(tmp_path, monkeypatch):
    model, x, y = linear(classes=3, shape=(784,), rows=2 * COHORT)
    sizes, close_run = [], Folder.close_run

    def measured(folder, report):
        sizes.append((tmp_path / "run.journal").stat().st_size)
        return close_run(folder, report)

    monkeypatch.setattr(Folder, "close_run", measured)
    monkeypatch.setattr("jaxrobust.host.blocks.BLOCK_BYTES", 1)
    eps = splitting_eps(boundary_distance(model, x, y, "Linf"))
    jrb.evaluate(model, jrb.Linf(eps), x, y, key=KEY, preset="quick", folder=tmp_path)
    assert x.nbytes / 10 < sizes[0] < 2 * x.nbytes
    assert not {"run.journal", "run.checkpoint"} & {path.name for path in tmp_path.iterdir()}


@pytest.mark.slow
def test_a_bfloat16_model_gets_a_number_and_is_saved_whole(tmp_path):
    plain, x, y = linear(rows=72)
    distance, narrow = boundary_distance(plain, x, y, "Linf"), jnp.bfloat16
    params = jax.tree.map(lambda w: jnp.asarray(w, narrow), plain.weights)
    model = jrb.from_function(lambda w, x: affine(w, jax.nn.relu(x.astype(narrow))), params)
    report = jrb.evaluate(model, jrb.Linf(splitting_eps(distance)), x.astype(narrow), y, key=KEY)
    assert report.robust_accuracy == pytest.approx(
        np.mean(distance > splitting_eps(distance)), abs=0.06
    )
    assert "float32 copy" in report.checks["gradient"].finding
    report.save(tmp_path)
    assert jrb.load(tmp_path).examples.x_adv.dtype == narrow
