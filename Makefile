PYTHON ?= python3
BIN := .venv/bin

.PHONY: serve test test-slow lint

serve: .venv/.runtime
	$(BIN)/shohin serve $(ARGS)

test: .venv/.dev
	$(BIN)/pytest $(ARGS)

test-slow: .venv/.dev
	$(BIN)/pytest -m 'slow and not cuda' $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@ .venv/.runtime
