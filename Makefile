PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint simulate bench servers servers-stop

demo: $(VENV)/.core
	$(BIN)/callboard demo

test: $(VENV)/.dev
	$(BIN)/pytest -n auto --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

simulate: $(VENV)/.dev
	CALLBOARD_CRASH_POINTS=10000 $(BIN)/pytest -n auto tests/engine/test_simulation.py

bench: $(VENV)/.dev
	$(BIN)/python bench/compare.py

servers:
	scripts/servers.sh start

servers-stop:
	scripts/servers.sh stop

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/.core
