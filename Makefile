PYTHON ?= python3
VENV ?= .venv
HOSTED = $(VENV)-hosted
BIN = $(VENV)/bin
SLOW = slow or browser or multihost
# The kernel that notebooks name is whichever `python` comes first.
export PATH := $(abspath $(BIN)):$(PATH)
# Tests start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-integration test-hosted lint lab bench bench-faults check-gpu

demo: $(VENV)/.dev
	$(BIN)/python -m tests.notebooks notebooks/quickstart.ipynb

# A file's tests share a pool, so they stay in one process.
test: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist loadfile -m "not ($(SLOW) or integration)"

test-slow: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist loadfile -m "($(SLOW)) and not integration"

test-integration: $(VENV)/.integration
	$(BIN)/pytest -m integration

# The core tests on the older Jupyter stack of hosted notebooks, which installing must not change.
test-hosted:
	$(PYTHON) -m venv $(HOSTED)
	$(HOSTED)/bin/pip install --quiet -r requirements-hosted.txt
	$(HOSTED)/bin/pip freeze --exclude-editable > $(HOSTED)/before.txt
	$(HOSTED)/bin/pip install --quiet -e .
	$(HOSTED)/bin/pip freeze | { ! grep -vxFf - $(HOSTED)/before.txt; }
	$(HOSTED)/bin/pytest -m "not integration and not browser" tests/notebook tests/output tests/widget/test_sampling.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

lab: $(VENV)/.dev
	$(BIN)/jupyter lab notebooks

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks.peers
	$(BIN)/python -m benchmarks.feeding
	$(BIN)/python -m benchmarks.growth
	$(BIN)/python -m benchmarks.steps
	$(BIN)/python -m benchmarks.one_gpu
	$(BIN)/python -m benchmarks.steering
	$(BIN)/python -m benchmarks.snapshots
	$(BIN)/python -m benchmarks.diagnosis

bench-faults: $(VENV)/.dev
	$(BIN)/python -m benchmarks.faults

check-gpu: $(VENV)/.dev
	$(BIN)/python -m benchmarks.check_gpu

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.%: requirements-%.txt requirements-dev.txt pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -r $<
	touch $@
