PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2
BIN := $(VENV)/bin

.PHONY: demo test test-slow test-pulp4 test-wheel lint schema

demo: $(VENV)/.ready
	$(BIN)/python -m autoplan.demo

test: $(VENV)/.ready
	$(BIN)/pytest -q -n $(JOBS) --dist worksteal

test-slow: $(VENV)/.ready
	$(BIN)/pytest -q -n $(JOBS) --dist worksteal -m slow

test-pulp4:
	.ci/test-pulp4

test-wheel: $(VENV)/.ready
	.ci/test-wheel $(abspath $(BIN))/python

schema: $(VENV)/.ready
	$(BIN)/python -m autoplan schema > docs/plan.schema.json

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
