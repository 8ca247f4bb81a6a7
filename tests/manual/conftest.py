import pytest


@pytest.fixture(autouse=True)
def as_a_user_runs_it(monkeypatch):
    monkeypatch.delenv("XLA_FLAGS", raising=False)
