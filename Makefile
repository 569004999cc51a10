PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed
SOURCES := __init__.py __main__.py core datasets models evaluation inference pretrain finetune weakly tune launch

.PHONY: install demo test trials versions gpu-test lint format

install: $(INSTALLED)

# torch goes in first, because DeepSpeed's installer looks for it.
$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/eventcap demo

# The tests' networks are too small for threads, so the cores take a file each.
test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

# All cluster, sweep and registry trials, the slow ones too.
# They need root, and the Debian packages that .ci/run installs.
trials: $(INSTALLED)
	$(BIN)/pytest tests/cluster tests/test_registry.py -m 'slow or not slow' -raP --show-capture=stdout

# Builds one environment of the oldest supported versions and one of the newest, and tries eventcap in each.
versions: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/test_versions.py -m slow -k environment -raP

gpu-test: $(INSTALLED)
	EVENTCAP_TEST_GPU=1 $(BIN)/pytest tests/test_speed.py -k on_a_gpu

# mypy goes by folder names, so it is shown the sources under one called eventcap.
lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typecheck && mkdir -p build/typecheck/eventcap
	ln -s $(addprefix ../../../,$(SOURCES)) build/typecheck/eventcap
	$(BIN)/mypy --package eventcap

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format --quiet .
