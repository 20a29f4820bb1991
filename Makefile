PYTHON ?= python3
BIN := .venv/bin
PIP := pip install --quiet --no-compile
# The large environments take pip minutes, and uv seconds.
UV := $(BIN)/uv pip install --quiet --system-certs
WORKERS ?= 2
GPU_TESTS = $(shell grep -rlE 'mark\.gpu|def test_.*\((cluster|four)' tests --include='test_*.py')

# Modules are compiled on their first import. Without the cache, every process would compile torch.
unexport PYTHONDONTWRITEBYTECODE

# The tests' processes share the cores, and torch's idle threads would spin on them.
test: export OMP_NUM_THREADS = 1
test-%: export OMP_NUM_THREADS = 1

.PHONY: demo test test-gpu test-long soak bench docs lint types format

demo: .venv/has-demo
	$(BIN)/python -m fnloop.demo --out runs/demo

test: lint types docs
	$(BIN)/pytest --numprocesses=$(WORKERS) --dist=loadfile -m "not slow"

# It installs nothing, so it uses the Python that has your torch: make test-gpu PYTHON=python3.12
test-gpu:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'This torch sees no GPU.'"
	PYTHONPATH=$(CURDIR):$(PYTHONPATH) $(PYTHON) -m pytest -m gpu $(GPU_TESTS)

test-long: .venv/has-dev
	$(BIN)/pytest tests/laws --hypothesis-profile=long --timeout=0
	$(BIN)/pytest -m slow

soak: .venv/has-dev
	PYTHONPATH=tests $(BIN)/python -m checkpoint.soak

bench: .venv/has-bench
	PYTHONPATH=tests $(BIN)/python -m benchmarks $(ONLY)

docs: .venv/has-dev
	$(BIN)/mkdocs build --strict --quiet

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports

types: .venv/has-dev
	$(BIN)/mypy --strict

format: .venv/has-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

.venv/has-uv: constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/$(PIP) --constraint constraints.txt uv
	touch $@

# torch goes in first and through pip, so that pip's settings alone choose its build.
.venv/has-torch: .venv/has-uv
	$(BIN)/$(PIP) --constraint constraints.txt torch
	touch $@

.venv/has-demo: .venv/has-torch pyproject.toml
	$(BIN)/$(PIP) --constraint constraints.txt --editable ".[demo]"
	touch $@

.venv/has-dev .venv/has-bench: .venv/has-%: .venv/has-torch pyproject.toml
	$(UV) --python .venv --constraint constraints.txt --editable ".[$*]"
	touch $@

include trackers.mk
include streams.mk
include versions.mk
