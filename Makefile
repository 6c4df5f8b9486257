# Each target does its own set-up, in .venv, apart from `accelerator`.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist worksteal

.PHONY: demo quick test lint accelerator

demo: .venv/.installed
	$(BIN)/python -m jaxfid target=HuggingFaceTB/SmolLM2-360M-Instruct

quick: .venv/.installed-quick
	$(PYTEST) --quick

test: .venv/.installed-dev
	$(PYTEST)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installs nothing, so that it works offline: $(PYTHON) must have JAX for the accelerator.
accelerator:
	$(PYTHON) -m jaxfid.cli.bench.accelerator $(OPTIONS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.installed-quick: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[quick]'
	touch $@ .venv/.installed

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@ .venv/.installed .venv/.installed-quick
