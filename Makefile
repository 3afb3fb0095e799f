# `make demo` and `make test` set up .venv on first use. To use another, pass VENV=its/folder.
VENV ?= .venv
PYTHON ?= python3
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -n 2 --dist loadfile

# What pip is held to. Any torch from 2.6 on works, with the torchvision that belongs to it:
# make test VERSIONS=torch TORCHVISION=torchvision
VERSIONS ?= torch==2.13.0
TORCHVISION ?= torchvision==0.28.0

export MLFLOW_DISABLE_TELEMETRY := true

.PHONY: demo test test-slow test-vision test-trainers test-benchmarks test-all lint install picture

demo: $(VENV)/.installed
	$(BIN)/optracker train model=gpt model.batch_size=32 optracker.total_steps=100000 \
		optracker.data_wait_ms=0 optracker.output_dir=optracker_runs/demo trainer.log_every_n_steps=100
	@echo "Open optracker_runs/demo/report.html. For more commands, first run: . $(BIN)/activate"

test: $(VENV)/.installed-dev
	$(PYTEST) -m "not slow and not vision"

test-slow: $(VENV)/.installed-dev
	$(PYTEST) --no-loadscope-reorder -m "slow and not (vision or trainers or benchmark)"

test-vision: $(VENV)/vision
	PYTHONPATH=$(abspath $<):tests $(BIN)/pytest -p torchvision_beside_cpu -m vision

test-trainers: $(VENV)/trainers
	PYTHONPATH=$(abspath $<) $(BIN)/pytest -m trainers tests/edits tests/jobs/test_dry_what_ifs.py tests/prediction/test_offload.py

test-benchmarks: $(VENV)/.installed-dev
	$(PYTEST) -m benchmark

test-all: test test-slow test-vision test-trainers test-benchmarks

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: $(VENV)/.installed-dev

picture: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/report_picture.py

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet $(VERSIONS) --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile $(VERSIONS) --editable ".[dev]"
	-$(BIN)/python -m compileall -qq -j 0 $(VENV)/lib # on all cores; some packages ship broken samples
	touch $@ $(VENV)/.installed

# These are kept apart, because transformers imports a torchvision that it finds, working or not.
$(VENV)/vision: | $(VENV)/.installed-dev
	$(BIN)/pip install --quiet --no-deps --target $@ $(TORCHVISION) timm

# So are these, because dry runs must also be tested on a machine without them.
$(VENV)/trainers: | $(VENV)/.installed-dev
	$(BIN)/pip install --quiet --no-deps --target $@ trl deepspeed einops hjson msgpack ninja py-cpuinfo
