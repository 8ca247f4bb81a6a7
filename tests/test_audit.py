"""Counting other people's examples again, and comparing reports."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import jaxrobust as jrb
from jaxrobust.statistics import median_interval, paired_interval
from tests.models import KEY, boundary_distance, linear, linear_params, peer, splitting_eps

pytestmark = pytest.mark.integration

MODEL, X, TRUE = linear()
WRONG = np.arange(len(X)) % 10 < 3
Y = np.where(WRONG, 1 - TRUE, TRUE)
DISTANCE = boundary_distance(MODEL, X, TRUE, "Linf")
EPS = splitting_eps(DISTANCE)


def crossed(model, factor):
    """Each row moved straight at a linear model's boundary, by so many times its distance."""
    y = np.asarray(model(X)).argmax(1)
    toward = np.sign(np.diff(model.weights[0]).T) * (1 - 2 * y[:, None])
    return np.float32(X + factor * boundary_distance(model, X, y, "Linf")[:, None] * toward)


def test_every_kind_of_fault_is_found():
    x_adv, rows = np.where(WRONG[:, None], X, crossed(MODEL, 1.05)), np.flatnonzero(~WRONG)
    near = rows[DISTANCE[rows] * 1.05 < EPS]
    x_adv[near[0]], x_adv[near[1], 0] = X[near[0]], np.nan
    report = jrb.audit(MODEL, jrb.Linf(EPS), X, Y, x_adv)
    found = {name: np.flatnonzero(flags).tolist() for name, flags in report.faults.items()}
    assert found == {
        "already_wrong": np.flatnonzero(WRONG).tolist(),
        "over_budget": np.setdiff1d(rows, near).tolist(),
        "out_of_bounds": [near[1]],
        "not_fooling": near[:2].tolist(),
        "tied": [],
    }
    assert report.success_rate == (len(near) - 2) / len(rows)
    assert report.naive_success_rate == 30 / 32
    assert report.mean_distance == pytest.approx(1.05 * DISTANCE[near[2:]].mean(), rel=1e-3)
    assert "naive" in str(report)


def test_a_move_from_one_wrong_answer_to_another_is_no_flip_unless_there_are_no_labels():
    model, x, predicted = linear(classes=3)
    found = jrb.run(jrb.PGD(), model, jrb.Linf(0.3), x, predicted, key=KEY).x_adv
    third = 3 - predicted - np.asarray(model(found)).argmax(1)
    assert jrb.audit(model, jrb.Linf(0.3), x, third, found).counts.n_flipped == 0
    unlabelled = jrb.audit(model, jrb.Linf(0.3), x, None, found)
    assert unlabelled.counts.n_flipped == len(x)
    assert "own first prediction" in unlabelled.threat_model.goal


def test_examples_of_another_shape_are_refused():
    with pytest.raises(jrb.InputError, match="one example for every row"):
        jrb.audit(MODEL, jrb.Linf(EPS), X, Y, X[~WRONG])


def torch_module():
    torch = peer("torch")
    module, (w, b) = torch.nn.Linear(12, 2).eval(), linear_params()
    module.load_state_dict({"weight": torch.tensor(w.T), "bias": torch.tensor(b)})
    return torch, module


def test_foolboxs_successes_include_the_clean_errors():
    (torch, module), foolbox = torch_module(), peer("foolbox")
    wrapped, attack = (
        foolbox.PyTorchModel(module, (0, 1), "cpu"),
        foolbox.attacks.LinfPGD(rel_stepsize=0.1),
    )
    _, x_adv, claimed = attack(wrapped, torch.tensor(X), torch.tensor(Y), epsilons=EPS)
    report = jrb.audit(MODEL, jrb.Linf(EPS), X, Y, x_adv)
    assert report.naive_success_rate == float(claimed.double().mean()) > report.success_rate
    np.testing.assert_array_equal(report.examples.success, ~WRONG & (DISTANCE < EPS))


def test_arts_unlabelled_attack_moves_clean_errors_into_being_right():
    torch, module = torch_module()
    estimators, attacks = peer("art.estimators.classification"), peer("art.attacks.evasion")
    classifier = estimators.PyTorchClassifier(
        module, torch.nn.CrossEntropyLoss(), (12,), 2, clip_values=(0, 1)
    )
    x_adv = attacks.FastGradientMethod(classifier, eps=EPS).generate(X)
    report = jrb.audit(MODEL, jrb.Linf(EPS), X, Y, x_adv)
    np.testing.assert_array_equal(report.examples.success, ~WRONG & (DISTANCE < EPS))
    assert jrb.audit(MODEL, jrb.Linf(EPS), X, None, x_adv).counts.n_flipped == np.sum(
        DISTANCE < EPS
    )


@pytest.fixture(scope="module")
def report():
    return jrb.evaluate(MODEL, jrb.Linf(EPS), X, TRUE, key=KEY)


@pytest.mark.slow
def test_a_gap_in_accuracy_is_not_a_gap_in_robustness(report):
    correct = report.examples.clean_correct & report.examples.success
    worse = replace(report, examples=replace(report.examples, clean_correct=correct))
    compared = jrb.compare(good=report, bad=worse)
    assert compared.common.sum() == report.counts.n_flipped
    (gap,) = compared.gaps
    assert gap.difference == 0
    assert gap.interval[0] < 0 < gap.interval[1]
    assert "wrong or flipped" in str(compared)


def test_distances_are_compared_row_by_row():
    near, far = (jrb.audit(MODEL, jrb.Linf(0.3), X, TRUE, crossed(MODEL, f)) for f in (1.1, 1.3))
    (gap,) = jrb.compare([far, near]).gaps
    assert gap.difference == pytest.approx(0.2 * np.median(DISTANCE), rel=1e-3)
    assert 0 < gap.interval[0] < gap.difference < gap.interval[1]


def test_other_rows_or_threats_are_refused_and_a_withheld_report_gives_no_gap(report):
    def other(x=X, y=TRUE, eps=EPS):
        return jrb.evaluate(MODEL, jrb.Linf(eps), x, y, key=KEY, checks=False)

    with pytest.raises(jrb.InputError, match="different examples"):
        jrb.compare(report, other(X[::-1], TRUE[::-1]))
    with pytest.raises(jrb.InputError, match="eps differs"):
        jrb.compare(report, other(eps=0.01))
    assert jrb.compare(report, other()).gaps[0].interval is None


def test_the_intervals_cover_the_truth_as_often_as_they_say():
    draws = stats.multinomial(200, [0.08, 0.03, 0.89]).rvs(1000, random_state=0)
    bounds = np.array([paired_interval(more, fewer, 200) for more, fewer, _ in draws])
    assert 0.93 < np.mean((bounds[:, 0] < 0.05) & (bounds[:, 1] > 0.05)) < 0.975
    bounds = np.array(
        [median_interval(row) for row in np.random.default_rng(0).normal(size=(1000, 41))]
    )
    assert 0.945 < np.mean((bounds[:, 0] < 0) & (bounds[:, 1] > 0)) < 0.99
    assert paired_interval(0, 9, 9)[0] == -1
