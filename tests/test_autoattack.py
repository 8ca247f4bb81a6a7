"""AutoAttack's interface, its ensemble and FAB, beside the original and the exact answer."""

import json

import jax
import numpy as np
import pytest

import jaxrobust as jrb
from tests.models import KEY, boundary_distance, linear, peer
from tests.test_torch_direct import FLIPS, PLAIN, THREAT, X, Y, dense, noisy
from tests.torch_models import Layer, cnn, images, torch

from jaxrobust.autoattack import AutoAttack, UntrustedFigureWarning  # isort: skip

pytestmark = pytest.mark.integration

nn = torch.nn
EPS = THREAT.eps.item()
TENSORS = torch.tensor(X), torch.tensor(Y).long()


def adversary(model, **options):
    return AutoAttack(model, **{"eps": EPS, "seed": 0, "verbose": False} | options)


def shortened(attack):
    attack.square.n_queries = 20
    attack.apgd.n_iter = attack.apgd_targeted.n_iter = attack.fab.n_iter = 10
    return attack


@pytest.mark.parametrize("norm", ["Linf", "L2", "L1"])
def test_fab_finds_a_linear_model_s_distances(norm):
    model, x, y = linear(classes=3)
    threat = getattr(jrb, norm)(5.0, bounds=None)
    result = jrb.run(jrb.FAB(targets=2), model, threat, x, y, key=KEY)
    np.testing.assert_allclose(
        result.distance, boundary_distance(model, x, y, norm), rtol=0.03, atol=1e-3
    )


@pytest.mark.parametrize(("norm", "eps"), [("Linf", 1.0), ("L2", 5.0), ("L1", 50.0)])
def test_fab_comes_as_near_as_the_original_within_the_box(norm, eps):
    original = peer("pyautoattack.fab_pt").FABAttack_PT
    net = cnn(classes=10)
    x = torch.tensor(images(16)).round()
    y = net(x).argmax(1)
    theirs = original(net, norm, eps=eps, seed=0, targeted=True, device="cpu").perturb(x, y)
    distance = (theirs - x).flatten(1).norm(float(norm[1:]), 1)
    ours = jrb.run(jrb.FAB(targets=9), jrb.from_torch(net), getattr(jrb, norm)(eps), x, y, key=0)
    assert ours.success.all()
    assert np.median(ours.distance / distance.detach().numpy()) == pytest.approx(1, abs=0.03)


def test_square_under_l1_flips_about_as_many_as_the_original():
    original = peer("pyautoattack.square").SquareAttack
    net = cnn(classes=10)
    x = torch.tensor(images(128))
    y = net(x).argmax(1)
    theirs = original(net, "L1", 500, 2.0, resc_schedule=False, device="cpu").perturb(x, y)
    flips = int((net(theirs).argmax(1) != y).sum())
    attack = jrb.Square(500, schedule=10_000)
    ours = jrb.run(attack, jrb.from_torch(net), jrb.L1(2.0), x, y, key=0)
    assert 10 < flips < 120
    assert ours.success.sum() >= 0.9 * flips


def test_the_standard_version_gives_tensors_and_autoattack_s_figure(tmp_path, capsys):
    net = dense()
    attack = adversary(net, verbose=True, log_path=tmp_path / "log.txt")
    x, y = TENSORS
    x_adv, labels = attack.run_standard_evaluation(x, y, bs=7, return_labels=True)
    assert torch.equal(labels, net(x_adv).argmax(1))
    np.testing.assert_array_equal(labels != y, FLIPS)
    assert torch.equal(x_adv[~FLIPS], x[~FLIPS])
    assert (x_adv - x).abs().max() <= EPS + 1e-6
    report = attack.report
    assert attack.clean_accuracy(x_adv, y, bs=5) == report.autoattack_accuracy == 1 - FLIPS.mean()
    assert [each.name for each in report.attacks[:4]] == ["apgd-ce", "apgd-t", "fab-t", "square"]
    assert "AutoAttack" in capsys.readouterr().out
    assert "AutoAttack" in (tmp_path / "log.txt").read_text()

    report.save(tmp_path / "saved")
    info = jrb.load(tmp_path / "saved").to_robustbench(tmp_path, "Ours2026", dataset="table")
    assert json.loads((tmp_path / "Ours2026.json").read_text()) == info
    assert info["autoattack_acc"] == info["reported"] == f"{100 * (1 - FLIPS.mean()):.2f}"
    assert torch.equal(torch.load(tmp_path / "Ours2026.pt"), x_adv)


def test_only_the_standard_ensemble_gives_autoattack_s_figure(tmp_path):
    for attack in (adversary(dense(), version="fast"), shortened(adversary(dense()))):
        attack.run_standard_evaluation(*TENSORS)
        assert "AutoAttack" not in str(attack.report)
        with pytest.raises(jrb.NotReportableError, match="not AutoAttack's"):
            _ = attack.report.autoattack_accuracy
        assert attack.report.to_robustbench(tmp_path, "m", overwrite=True)["autoattack_acc"] == ""


def test_an_export_overwrites_nothing_and_takes_only_known_fields(tmp_path):
    report = jrb.evaluate(PLAIN, jrb.Linf(8 / 255), X, Y, key=0, preset="quick")
    assert report.to_robustbench(tmp_path, "m")["eps"] == "8/255"
    report.to_robustbench(tmp_path, "m")
    with pytest.raises(jrb.InputError, match="overwrite=True"):
        report.to_robustbench(tmp_path, "m", venue="other")
    with pytest.raises(jrb.InputError, match="autoattack_acc"):
        report.to_robustbench(tmp_path, "n", autoattack_acc="99")
    with pytest.raises(jrb.InputError, match="no folder"):
        report.to_robustbench(tmp_path, "../m")


def test_a_masked_gradient_gets_a_warning_and_the_fast_version_repairs_it():
    net = nn.Sequential(Layer(lambda x: torch.round(255 * x) / 255), dense())
    attack = shortened(adversary(net, version="custom", attacks_to_run=["apgd-ce"]))
    with pytest.warns(UntrustedFigureWarning, match="cannot be trusted.*fast"):
        weak = attack.run_standard_evaluation(*TENSORS)
    strong = adversary(net, version="fast").run_standard_evaluation(*TENSORS)
    assert attack.clean_accuracy(strong, Y) < attack.clean_accuracy(weak, Y)


def test_what_the_checks_flip_is_not_among_the_ensemble_s_examples():
    attack = adversary(dense(), version="custom", attacks_to_run=["square"])
    attack.square.n_queries = 1
    with pytest.warns(UntrustedFigureWarning):
        x_adv = attack.run_standard_evaluation(*TENSORS)
    report = attack.report
    assert (x_adv != TENSORS[0]).any(1).sum() == report.attacks[0].new_flips
    assert report.counts.n_flipped > report.attacks[0].new_flips


def test_each_attack_of_the_plus_version_runs_by_itself():
    attack = shortened(adversary(dense(), version="plus"))
    found = attack.run_standard_evaluation_individual(*TENSORS)
    assert list(found) == ["apgd-ce", "apgd-dlr", "fab", "square", "apgd-t", "fab-t"]
    for x_adv in found.values():
        assert 1 - FLIPS.mean() <= attack.clean_accuracy(x_adv, Y) < 1


def test_a_random_model_is_found_out():
    attack = shortened(adversary(noisy(), version="rand"))
    attack.run_standard_evaluation_individual(*TENSORS)
    assert attack.report.attacks[0].settings["eot_samples"] == 20
    assert attack.report.randomness is not None
    attack.apgd.eot_iter = 1
    with pytest.warns(UntrustedFigureWarning, match='version="rand"'):
        attack.run_standard_evaluation_individual(*TENSORS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"norm": "L0"}, "norm must be"),
        ({"version": "best"}, "version must be"),
        ({"attacks_to_run": ["fab"]}, "custom"),
        ({"version": "custom"}, "must name some"),
        ({"version": "custom", "attacks_to_run": ["pgd"]}, "'pgd'"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(jrb.InputError, match=message):
        adversary(dense(), **options).run_standard_evaluation(*TENSORS)


def test_the_preset_refuses_what_the_ensemble_is_not_for():
    with pytest.raises(jrb.InputError, match="Linf, L2 or L1"):
        jrb.evaluate(PLAIN, jrb.L0(2), X, Y, key=0, preset="autoattack")


ENTRY_POINTS = {
    "run": lambda key: jrb.run(jrb.PGD(2), PLAIN, THREAT, X, Y, key=key).x_adv,
    "evaluate": lambda key: (
        jrb.evaluate(PLAIN, THREAT, X, Y, key=key, attacks=jrb.PGD(2), checks=False).examples.x_adv
    ),
    "minimum": lambda key: (
        jrb.minimum_perturbation(
            PLAIN, THREAT, X, Y, key=key, attacks=jrb.FMN(2), checks=False
        ).examples.x_adv
    ),
    "sweep": lambda key: (
        jrb.sweep(jrb.PGD(2), {"eps": [0.1]}, PLAIN, THREAT, X, Y, key=key).examples.x_adv
    ),
    "queries": lambda key: (
        jrb.evaluate_queries(
            jrb.Oracle(PLAIN, output="logits"), THREAT, X, Y, key=key, budget=20
        ).examples.x_adv
    ),
    "transfer": lambda key: (
        jrb.evaluate_transfer(
            jrb.Oracle(PLAIN, output="logits"), PLAIN, THREAT, X, Y, key=key, budget=4
        ).examples.x_adv
    ),
    "check_gradient": lambda key: jrb.check_gradient(PLAIN, X, Y, key=key).evidence["median_error"],
}


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_an_integer_is_the_key_of_that_seed(name):
    np.testing.assert_array_equal(ENTRY_POINTS[name](7), ENTRY_POINTS[name](jax.random.key(7)))


def test_an_integer_key_is_refused_under_jit():
    with pytest.raises(jrb.InputError, match="same draws in every call"):
        jax.jit(lambda x: jrb.run(jrb.PGD(), PLAIN, THREAT, x, Y, key=0))(X)


def test_a_rare_random_choice_is_found_out():
    net = dense()
    attack = adversary(
        lambda x: net(x) + 3 * (torch.rand(()) < 0.15), version="custom", attacks_to_run=["apgd-ce"]
    )
    attack.apgd.n_iter = attack.apgd.n_restarts = 1
    with pytest.warns(UntrustedFigureWarning, match="random"):
        attack.run_standard_evaluation_individual(*TENSORS)


def test_a_log_that_cannot_be_written_is_refused_before_the_run(tmp_path):
    with pytest.raises(FileNotFoundError):
        adversary(dense(), log_path=tmp_path / "missing" / "log.txt")


@pytest.mark.parametrize(
    ("threat", "goal"),
    [
        (THREAT, jrb.TopK(2)),
        (jrb.Linf(EPS, mask=np.arange(X.shape[1]) < 3), None),
        (jrb.Linf(EPS, bounds=None), None),
    ],
)
def test_only_robustbench_s_own_threat_is_exported(threat, goal, tmp_path):
    report = jrb.evaluate(PLAIN, threat, X, Y, key=0, goal=goal, attacks=jrb.PGD(1), checks=False)
    with pytest.raises(jrb.InputError, match="RobustBench's figures are for"):
        report.to_robustbench(tmp_path, "m")
