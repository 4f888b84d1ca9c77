PYTHON ?= python3
BIN := .venv/bin
# Compiling every installed module takes minutes. Python caches the few that it imports.
INSTALL := $(BIN)/pip install -q --no-compile -c constraints.txt -e
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs lint pytest test

demo: .venv/base
	$(BIN)/preferent dpo --config examples/demo.toml --out runs/demo-$$(date +%Y%m%d-%H%M%S)

docs: .venv/base
	$(BIN)/python -m preferent.cli.option_reference > docs/options.md

test: .venv/dev
	$(MAKE) --no-print-directory -j 2 lint pytest

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

pytest: .venv/dev
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

.venv/base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	touch $@

.venv/dev: .venv/base
	$(INSTALL) '.[dev]'
	touch $@
