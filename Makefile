PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Compiling every module of every package takes longer than installing them, so each is compiled when first imported.
INSTALL := -m pip install --quiet --disable-pip-version-check --no-compile
unexport PYTHONDONTWRITEBYTECODE
PYTEST := -m pytest --quiet --numprocesses 2 --dist worksteal -rs

.PHONY: demo docs quick lint test pytest wheel

demo: $(VENV)/base-installed
	$(BIN)/evenhand demo

# Build the documentation site in build/docs. A broken link fails the build.
docs: $(VENV)/docs-installed
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs build/docs

# Run the tests that are not marked slow.
quick: $(VENV)/dev-installed
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST) -m "not slow"

lint: $(VENV)/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

test: $(VENV)/dev-installed
	$(MAKE) --jobs 3 --output-sync=target --no-print-directory lint docs pytest

pytest: $(VENV)/dev-installed
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST)

# Run the demo from a built wheel, with only the base dependencies, outside the checkout.
wheel:
	temp_dir=$$(mktemp -d) && trap 'rm -rf "$$temp_dir"' EXIT && $(PYTHON) -m venv "$$temp_dir/env" \
	&& "$$temp_dir/env/bin/pip" wheel --quiet --disable-pip-version-check --no-deps --wheel-dir "$$temp_dir" . && cd "$$temp_dir" \
	&& env/bin/python $(INSTALL) --constraint "$(CURDIR)/constraints.txt" evenhand-*.whl \
	&& env/bin/evenhand demo | tail -n 1 && test -s evenhand-demo.html

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/base-installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python $(INSTALL) --constraint constraints.txt --editable .
	touch $@

$(VENV)/docs-installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python $(INSTALL) --constraint constraints.txt --editable ".[docs]"
	touch $@

$(VENV)/dev-installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python $(INSTALL) --constraint constraints.txt --editable ".[dev]"
	touch $(VENV)/docs-installed $@
