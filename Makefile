PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench gpu floors newest arm windows reference

.venv/core: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/dev: .venv/core
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: .venv/core
	$(BIN)/python examples/pronounce.py

test: .venv/dev
	$(BIN)/pytest --numprocesses auto

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/dev
	$(BIN)/pip install --quiet --editable '.[bench]'
	$(BIN)/recurra bench

reference: .venv/dev
	$(BIN)/python docs/reference.py

floors newest: .venv/dev
	.ci/releases $@ --numprocesses auto

arm windows: .venv/dev
	.ci/elsewhere $@

gpu:
	PYTHON=$(PYTHON) .ci/gpu
