# `make demo` and `make test` set up .venv on first use. To use another, pass VENV=its/folder.
VENV ?= .venv
PYTHON ?= python3
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -n 2 --dist loadfile

# The release that the project is tested on. Any from 2.6 on works: make test TORCH=torch
TORCH ?= torch==2.13.0

export MLFLOW_DISABLE_TELEMETRY := true

.PHONY: demo test test-slow test-all lint install

demo: $(VENV)/.installed
	$(BIN)/optracker train model=gpt model.batch_size=32 optracker.total_steps=100000 \
		optracker.data_wait_ms=0
	@echo "To open the run: $(BIN)/mlflow ui --backend-store-uri sqlite:///mlflow.db"

test: $(VENV)/.installed-dev
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.installed-dev
	$(PYTEST) -m slow

test-all: test test-slow

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: $(VENV)/.installed-dev

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet "$(TORCH)" --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@ $(VENV)/.installed
