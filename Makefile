PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test test-long soak bench docs lint types format

demo: .venv/has-demo
	$(BIN)/python -m fnloop.demo --out runs/demo

test: lint types docs
	$(BIN)/pytest

test-long: .venv/has-dev
	$(BIN)/pytest tests/laws --hypothesis-profile=long --timeout=0

soak: .venv/has-dev
	PYTHONPATH=tests $(BIN)/python -m checkpoints.soak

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

# torch goes in first and alone, so that no other package chooses its version or build.
.venv/has-torch: constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) torch
	touch $@

.venv/has-demo .venv/has-dev .venv/has-bench: .venv/has-%: .venv/has-torch pyproject.toml
	$(INSTALL) --editable ".[$*]"
	touch $@

include trackers.mk
