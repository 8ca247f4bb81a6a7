# Each target sets up what it needs, in $(VENV).
PYTHON ?= python3
NEWEST_PYTHON ?= python3.13
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 4
MARKS ?= not slow and not integration
TORCH ?= torch==2.13.0
NEWEST_TORCH ?= torch==2.14.1

.PHONY: demo test test-integration test-slow test-newest test-newest-torch lint docs peers benchmark

demo: $(VENV)/.demo
	$(BIN)/jaxrobust demo

# The tests against PyTorch, ART and Foolbox are skipped until `make peers` has run.
test: $(VENV)/.test
	$(PYTEST) -m "$(MARKS)" --dist loadfile --ignore tests/manual $(TESTS)

# Whole evaluations: defences, misleading models, meshes and the recipes.
test-integration:
	$(MAKE) test MARKS="integration and not slow"

# The longest evaluations, pages and notebooks, which the other targets leave out.
test-slow: peers $(VENV)/.test $(VENV)/.docs
	$(PYTEST) -m slow --dist loadfile

# The tests that depend most on JAX's version, on the newest packages that pyproject.toml allows.
CORE := models fast_gradient smoothing repairs transformations oracles
test-newest:
	$(MAKE) test VENV=$(VENV)-newest PYTHON=$(NEWEST_PYTHON) MARKS="not slow" \
		TESTS="$(CORE:%=tests/test_%.py)"

# The translator's tests, on the newest PyTorch that pyproject.toml allows.
TRANSLATOR := tests/test_torch_translation.py tests/test_torch_host.py tests/test_torch_published.py
test-newest-torch:
	$(MAKE) peers test VENV=$(VENV)-torch TORCH=$(NEWEST_TORCH) MARKS="not slow" TESTS="$(TRANSLATOR)"

lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds the manual, and runs its examples and the benchmark notebook.
docs: peers $(VENV)/.test $(VENV)/.docs
	$(BIN)/mkdocs build --quiet
	$(PYTEST) -m "not slow" tests/manual

peers: $(VENV)/.demo $(VENV)/.peers
	$(PIP) $(TORCH)
	$(PIP) --no-deps -r benchmarks/peers.txt

# Uses a GPU if JAX and PyTorch both see one.
benchmark: peers
	$(if $(DATA),,$(error Give the folder of checkpoints and images, as DATA=path))
	$(BIN)/python -m benchmarks.pgd_speed $(DATA)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(PIP) --editable ".[$*]"
	touch $@
