"""Candidate gradients are tried by cost, and a dear one goes on only if it pays."""

import numpy as np
import pytest
from jax import lax

import jaxrobust as jrb
from jaxrobust.core.problem import read_problem
from jaxrobust.host import trials
from jaxrobust.host.session import Session
from jaxrobust.host.trials import Candidate, Trials
from jaxrobust.transforms.work import gradient_work
from tests.models import KEY, affine, boundary_distance, linear, linear_params, splitting_eps

PLAIN, X, Y = linear()
EPS = splitting_eps(boundary_distance(PLAIN, X, Y, "Linf"))


def guide(params, x):
    """The plain model, with its slope scaled, after some rounds of work that change nothing."""
    w, scale, rounds = params
    x = lax.scan(lambda z, _: (z @ np.eye(12, 256) @ np.eye(256, 12), None), x, rounds)[0]
    return affine(w, jrb.bpda(lambda x: x, lambda x: scale * x)(x))


def candidate(name, scale, rounds):
    return Candidate(name, jrb.from_function(guide, (linear_params(), scale, np.zeros(rounds))))


def race(eps, *candidates):
    """The winner, and how many rows each trial had, in order."""
    session = Session(read_problem(PLAIN, jrb.Linf(eps), X, Y, key=KEY))
    (tried := Trials(session, jrb.PGD(5))).race(candidates)
    rows = [(r.name.removeprefix("trial: "), r.effort.attacks.sum()) for r in session.records]
    return tried.ranked()[0].candidate.name, rows


@pytest.fixture
def _nothing_is_cheap(monkeypatch):
    monkeypatch.setattr(trials, "_CHEAP", 0)


def test_work_counts_every_round_of_a_loop():
    one, some, many = (gradient_work(candidate("", 1.0, n).model, X) for n in (1, 3, 5))
    assert many - some == pytest.approx(some - one)
    assert some > 2 * one


def test_nothing_is_tried_once_no_row_stands():
    dear, cheap = candidate("dear", 1.0, 8), candidate("cheap", 1.0, 1)
    assert race(0.5, dear, cheap) == ("cheap", [("cheap", len(X))])


@pytest.mark.usefixtures("_nothing_is_cheap")
def test_a_dear_candidate_that_gains_nothing_is_dropped_after_a_few_rows():
    winner, (first, second) = race(EPS, candidate("dear", 1.0, 8), candidate("cheap", 1.0, 1))
    assert (winner, first, second[0]) == ("cheap", ("cheap", len(X)), "dear")
    assert second[1] <= 4


@pytest.mark.usefixtures("_nothing_is_cheap")
@pytest.mark.parametrize("eps", [EPS, 1e-4])
def test_a_dear_candidate_that_gains_gets_every_row_even_if_none_falls(eps):
    winner, rows = race(eps, candidate("dear", 1.0, 8), candidate("blind", 0.0, 1))
    assert winner == "dear"
    assert sum(count for name, count in rows if name == "dear") == len(X)


def test_on_a_small_model_every_candidate_gets_every_row():
    _, rows = race(EPS, candidate("dear", 1.0, 8), candidate("cheap", 1.0, 1))
    assert rows == [("cheap", len(X)), ("dear", len(X))]
