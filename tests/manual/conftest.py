import pytest


@pytest.fixture(autouse=True)
def as_a_user_runs_it(monkeypatch, tmp_path_factory):
    """With XLA's own settings, and a persistent cache, since most pages use the demo's network."""
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    monkeypatch.setenv("JAX_ENABLE_COMPILATION_CACHE", "true")
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "cache"))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
