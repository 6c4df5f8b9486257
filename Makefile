# Each target does its own set-up, in .venv, apart from `accelerator`.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist worksteal

.PHONY: demo quick test lint docs wheel versions accelerator

demo: .venv/.installed
	$(BIN)/python -m jaxfid explain docs/examples/log.jsonl out=outputs/why
	$(BIN)/python -m jaxfid task.path=docs/examples/reviews.csv 'ablation.fields=[text]' \
		target=HuggingFaceTB/SmolLM2-360M-Instruct out=outputs/audit

quick: .venv/.installed-quick
	$(PYTEST) --quick

test: .venv/.installed-dev
	$(PYTEST)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Writes the manual's reference from the code.
docs: .venv/.installed
	$(BIN)/python tools/reference.py

wheel:
	.ci/wheel $(PYTHON)

# Renews constraints.txt, for every Python and platform. The `tpu` extra adds only libtpu, which
# JAX pins itself.
versions: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --upgrade uv
	$(BIN)/uv pip compile pyproject.toml --extra dev --extra cuda --extra cuda12 --upgrade \
	  --universal --python-version 3.11 --no-annotate --custom-compile-command 'make versions' \
	  --quiet --output-file constraints.txt

# Installs nothing, so that it works offline: $(PYTHON) must have JAX for the accelerator.
accelerator:
	$(PYTHON) -m jaxfid.bench.accelerator $(OPTIONS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/.installed-quick: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[quick]'
	touch $@ .venv/.installed

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[dev]'
	touch $@ .venv/.installed .venv/.installed-quick
