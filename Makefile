PYTHON ?= python3
BIN := .venv/bin
RUNNABLE := .venv/.runnable
READY := .venv/.installed

# Every test process would compile trialog again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test quick-suite test-slow test-gpu lint bench

demo: $(RUNNABLE)
	$(BIN)/trialog demo

test: $(READY)
	$(MAKE) --no-print-directory --jobs 2 lint quick-suite

quick-suite: $(READY)
	$(BIN)/pytest -n 3 --dist worksteal

test-slow: $(READY)
	$(BIN)/pytest -m slow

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

# Compiling only what gets imported saves minutes.
$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable ".[dev]"
	$(BIN)/python -c "import torch._dynamo, trialog._cli.running, trialog._worker.server"
	touch $@ $(RUNNABLE)
