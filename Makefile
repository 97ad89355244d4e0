PYTHON ?= python3
BIN := .venv/bin
PAGE := shohin/api/http/ui

.PHONY: serve test test-slow test-cuda test-mlx test-ray soak lint lint-page vendor

serve: .venv/.runtime
	$(BIN)/shohin serve $(ARGS)

# Each test belongs to exactly one of these five.
test: .venv/.dev
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

test-slow: .venv/.dev
	$(BIN)/pytest -m 'slow and not (cuda or mlx or ray)' $(ARGS)

test-cuda: .venv/.dev
	$(BIN)/pytest -m 'cuda and not (mlx or ray)' $(ARGS)

test-mlx: .venv/.extras
	$(BIN)/pytest -m 'mlx and not ray' $(ARGS)

test-ray: .venv/.extras
	$(BIN)/pytest -m ray $(ARGS)

soak: .venv/.dev
	$(BIN)/python -m tests.soak $(ARGS)

# mypy reads the types of MLX and Ray.
lint: .venv/.extras
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The page's types, and that its libraries are the pinned ones.
lint-page: .venv/.page
	.venv/page/node_modules/.bin/tsc --project $(PAGE)
	$(PAGE)/vendor.sh .venv/page/node_modules .venv/page/vendor
	diff --recursive --brief .venv/page/vendor $(PAGE)/static/vendor

vendor: .venv/.page
	$(PAGE)/vendor.sh .venv/page/node_modules $(PAGE)/static/vendor

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@ .venv/.runtime

.venv/.extras: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev,clients,mlx,ray]'
	touch $@ .venv/.dev .venv/.runtime

# The clients from npm, for tests/clients.
.venv/.npm: tests/clients/package.json | $(BIN)/python
	mkdir -p .venv/npm
	cp $< .venv/npm
	npm install --prefix .venv/npm --silent --no-package-lock --no-audit --no-fund
	touch $@

.venv/.page: $(PAGE)/package.json
	mkdir -p .venv/page
	cp $< .venv/page
	npm install --prefix .venv/page --silent --no-package-lock --no-audit --no-fund --ignore-scripts
	touch $@
