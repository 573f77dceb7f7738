PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint site bench gpu-check release-check

demo: $(VENV)/installed
	$(BIN)/parsp run demo --out runs/demo

test: $(VENV)/installed
	$(BIN)/pytest -n 2 --dist worksteal

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

site: $(VENV)/installed
	$(BIN)/python docs/reference/generate.py
	$(BIN)/mkdocs build --strict

bench: $(VENV)/installed
	$(BIN)/python -m benchmarks $(ONLY)

# With the Python at hand, since a GPU image brings its own torch.
gpu-check:
	$(PYTHON) -m pytest tests/core/test_cuda.py
	$(PYTHON) -m benchmarks gpu

release-check: $(VENV)/installed
	$(BIN)/pytest -s tests/slow/check_*.py

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
