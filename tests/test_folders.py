"""A run's folder speaks only for its own model, and loses nothing that was in it."""

import functools
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrobust as jrb
from jaxrobust.runtime.monitor import Monitor
from tests import make_paid
from tests.models import KEY, affine, boundary_distance, linear, linear_params, splitting_eps
from tests.test_users_files import contents, memory_map, stored

pytestmark = pytest.mark.integration

MODEL, X, Y = linear(classes=3)
DISTANCES = boundary_distance(MODEL, X, Y, "Linf")
THREAT = jrb.Linf(splitting_eps(DISTANCES))
ONE_ATTACK = {"attacks": jrb.PGD(3), "checks": False}
GRID = {"steps": [1, 3]}


def numpy_model(params):
    return jrb.from_numpy(lambda x: affine(params, x), vjp=lambda x, c: c @ params[0].T)


def query(params, x, y, **options):
    oracle = jrb.Oracle(functools.partial(affine, params), output="logits")
    return jrb.evaluate_queries(oracle, THREAT, x, y, budget=9, **options)


def transfer(params, x, y, **options):
    oracle = jrb.Oracle(functools.partial(affine, linear_params(3)), output="logits")
    surrogate = numpy_model(params)
    return jrb.evaluate_transfer(oracle, surrogate, THREAT, x, y, budget=2, steps=2, **options)


ENTRY_POINTS = {
    "evaluate": lambda p, *a, **k: jrb.evaluate(numpy_model(p), THREAT, *a, **ONE_ATTACK, **k),
    "union": lambda p, *a, **k: jrb.evaluate(numpy_model(p), [THREAT], *a, **ONE_ATTACK, **k),
    "minimum": lambda p, *a, **k: jrb.minimum_perturbation(
        numpy_model(p), THREAT, *a, attacks=jrb.FMN(3), checks=False, **k
    ),
    "sweep": lambda p, *a, **k: jrb.sweep(jrb.PGD(), GRID, numpy_model(p), THREAT, *a, **k),
    "tune": lambda p, *a, **k: jrb.tune(numpy_model(p), THREAT, *a, grid=GRID, **k),
    "transfer": transfer,
    "queries": query,
}


def twins():
    """Two models' weights, which differ only on features that are 0 in the data, and the data."""
    w, b = linear_params(3)
    x = np.where(np.arange(X.shape[1]) < 3, 0, X).astype(np.float32)
    other = np.concatenate([-3 * w[:3], w[3:]])
    return (w, b), (other, b), x, affine((w, b), x).argmax(1)


@pytest.mark.parametrize("name", [name for name in ENTRY_POINTS if name != "queries"])
def test_a_model_that_differs_only_off_the_data_is_refused(name, tmp_path):
    first, second, x, y = twins()
    run = functools.partial(ENTRY_POINTS[name], key=KEY, folder=tmp_path)
    report = run(first, x, y)
    before = contents(tmp_path)
    with pytest.raises(jrb.InputError, match="another run"):
        run(second, x, y)
    assert contents(tmp_path) == before
    np.testing.assert_array_equal(run(first, x, y).examples.x_adv, report.examples.x_adv)


def test_a_stronger_preset_does_not_go_on_from_another_models_points(tmp_path):
    first, second, x, y = twins()
    options = {"key": KEY, "folder": tmp_path, "checks": False}
    jrb.evaluate(numpy_model(first), THREAT, x, y, preset="quick", **options)
    with pytest.raises(jrb.InputError, match="saved points"):
        jrb.evaluate(numpy_model(second), THREAT, x, y, **options)


def test_a_journal_without_saved_points_is_not_trusted_behind_a_callback(tmp_path):
    first, second, x, y = twins()
    run = functools.partial(ENTRY_POINTS["evaluate"], key=KEY)
    run(first, x, y, folder=tmp_path)
    for name in ("run.points", "report.json"):  # As a kill within the first attack leaves it.
        (tmp_path / name).unlink()
    report = run(second, x, y, folder=tmp_path)
    np.testing.assert_array_equal(report.examples.x_adv, run(second, x, y).examples.x_adv)


def test_a_model_whose_outputs_the_search_replaces_is_known_again(tmp_path):
    model = jrb.from_function(
        lambda x: 5 * jax.nn.one_hot(affine(linear_params(3), x).argmax(1), 3)
    )
    run = functools.partial(jrb.evaluate, model, THREAT, X, Y, key=KEY, preset="quick")
    assert run(folder=tmp_path).counts == run(folder=tmp_path).counts


def test_an_endpoint_that_differs_only_off_the_data_is_withheld_and_the_report_stays(tmp_path):
    first, second, x, y = twins()
    report = query(first, x, y, key=KEY, folder=tmp_path)
    assert query(first, x, y, key=KEY, folder=tmp_path).reportable
    assert query(second, x, y, key=KEY, folder=tmp_path).checks["canaries"].verdict == "fail"
    assert jrb.load(tmp_path).success_rate == report.success_rate


def test_other_losses_do_not_erase_the_answers_in_a_folder_of_the_first_release(tmp_path):
    folder = shutil.copytree(make_paid.FOLDER / "transfer", tmp_path / "run")
    before = contents(folder)
    with pytest.raises(jrb.InputError, match="another run"):
        make_paid.run("transfer", folder, losses=["margin"])
    assert contents(folder) == before


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_a_run_does_not_begin_over_a_saved_report_or_the_users_files(name, tmp_path):
    stored("evaluation").save(tmp_path / "saved")
    for own in ("report.json", "run.notes", "run.points", "run.journal", "run.json"):
        (tmp_path / own).mkdir()
        (tmp_path / own / own).write_text('{"mine": 1}')
    before = contents(tmp_path)
    for folder in tmp_path.iterdir():
        with pytest.raises(jrb.InputError, match="a new folder"):
            ENTRY_POINTS[name](linear_params(3), X, Y, key=KEY, folder=folder)
    assert contents(tmp_path) == before


def test_a_run_does_not_go_on_over_what_the_user_has_put_in_its_folder(tmp_path):
    run = functools.partial(jrb.evaluate, MODEL, THREAT, X, Y, key=KEY, **ONE_ATTACK)
    run(folder=tmp_path).save(tmp_path)
    (tmp_path / "run.notes").write_text("mine")
    with pytest.raises(jrb.InputError, match=r"run\.notes"):
        run(folder=tmp_path)
    assert (tmp_path / "run.notes").read_text() == "mine"
    stored("evaluation").save(tmp_path, overwrite=True)
    with pytest.raises(jrb.InputError, match="did not make"):
        run(folder=tmp_path)


@pytest.mark.parametrize("threat", [THREAT, [THREAT]], ids=["one", "union"])
def test_a_finished_report_stays_until_a_stronger_preset_has_finished(
    threat, tmp_path, monkeypatch
):
    run = functools.partial(jrb.evaluate, MODEL, threat, X, Y, key=KEY, folder=tmp_path)
    exact = np.mean(THREAT.eps < DISTANCES)
    assert run(preset="quick").robust_accuracy == exact
    with monkeypatch.context() as patch:  # The clock counts passes, so the search gets under way.
        patch.setattr(Monitor, "elapsed", property(lambda monitor: monitor.passes))
        assert run(preset="standard", time_limit=100).unfinished
    assert jrb.load(tmp_path).robust_accuracy == exact
    assert run(preset="quick", time_limit=0).robust_accuracy == exact
    assert run(preset="standard").robust_accuracy == exact
    assert "standard" in jrb.load(tmp_path).threat_model.budget
    assert run(preset="standard", time_limit=0).robust_accuracy == exact


def test_a_union_is_not_replaced_by_one_of_fewer_threats(tmp_path):
    options = {"key": KEY, "folder": tmp_path, "each_in_full": True, **ONE_ATTACK}
    for threats in ([THREAT], [THREAT, jrb.Linf(0.01)], [THREAT]):
        jrb.evaluate(MODEL, threats, X, Y, **options)
    assert len(jrb.load(tmp_path).threats) == 2


def test_an_evaluation_and_an_audit_keep_the_arrays_that_they_were_given(tmp_path):
    x, edit = memory_map(tmp_path, X.shape)
    report = jrb.evaluate(MODEL, THREAT, x, Y, key=KEY, **ONE_ATTACK)
    audit = jrb.audit(MODEL, THREAT, x, Y, x)
    edit()
    assert all(kept.all() for kept in (report.inputs.x, audit.inputs.x, audit.examples.x_adv))


def test_a_report_names_the_file_of_an_obstacle_and_not_its_folder(tmp_path):
    model = jrb.from_function(lambda x: affine(linear_params(3), jnp.round(64 * x) / 64))
    report = jrb.evaluate(model, THREAT, X, Y, key=KEY, folder=tmp_path, **ONE_ATTACK)
    assert report.obstacles[0].source.startswith(f"{Path(__file__).name}:")
    assert str(Path(__file__).parent) not in (tmp_path / "report.json").read_text()
