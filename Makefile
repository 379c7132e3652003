PYTHON ?= python3
BIN := .venv/bin
RUNNABLE := .venv/.runnable
READY := .venv/.installed

# Every test process would compile trialog again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-gpu lint bench

demo: $(RUNNABLE)
	$(BIN)/trialog demo

test: lint
	$(BIN)/pytest -n 3 --dist worksteal

test-gpu: $(READY)
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch sees no GPU.')"
	$(BIN)/pytest -m gpu

lint: $(READY)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/pip install --quiet --editable ".[dev,bench]"
	$(BIN)/python bench/run.py $(ARGS)

$(RUNNABLE): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable . torch==2.13.0
	touch $@

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@ $(RUNNABLE)
