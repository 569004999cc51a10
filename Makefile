PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed
EDITABLE := $(VENV)/editable
SOURCES := __init__.py __init__.pyi __main__.py py.typed core datasets training models video evaluation inference registry pretrain finetune weakly tune launch

# The tests start many processes, each of which would compile eventcap again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test trials versions gpu-check gpu-test lint format

install: $(INSTALLED)

# torch goes in first, because DeepSpeed's installer looks for it.
# pip would compile the libraries on one core, their own tests too, which is most of an install's time.
# Editors, pyright and mypy go by folder names, so the sources get links in a folder called eventcap.
$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt torch
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -W ignore -m compileall -qq -j 0 -x '/site-packages/.*/tests/' $(VENV)/lib || true # some are for newer Pythons
	rm -rf $(EDITABLE) && mkdir -p $(EDITABLE)/eventcap
	ln -s $(addprefix ../../../,$(SOURCES)) $(EDITABLE)/eventcap
	echo $(abspath $(EDITABLE)) > "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/eventcap-links.pth"
	touch $@

demo: $(INSTALLED)
	$(BIN)/eventcap demo

# The tests' networks are too small for threads, so the cores take a file each.
test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

# All tests, with the slow cluster, sweep and registry trials.
# They need root, and the Debian packages that .ci/run installs.
trials: $(INSTALLED)
	$(BIN)/pytest --ignore tests/test_versions.py -m 'slow or not slow' -raP --show-capture=stdout

# Builds one environment of the oldest supported versions and one of the newest, and tries eventcap in each.
versions: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/test_versions.py -m slow -k environment -raP

# These two install nothing, since a GPU machine often has its own build of torch and no network.
GPU_PYTHON := $(or $(wildcard $(BIN)/python),$(PYTHON))

# Compares a GPU's results with the CPU's, and times it. FLAGS=--help lists the options.
gpu-check:
	$(GPU_PYTHON) benchmarks/gpu_check.py $(FLAGS)

# The one test of the suite that needs a GPU: no training step makes the host wait for it.
gpu-test:
	links=$$(mktemp -d) && trap 'rm -r "$$links"' EXIT && ln -s "$(CURDIR)" "$$links/eventcap" && \
	PYTHONPATH="$$links$${PYTHONPATH:+:$$PYTHONPATH}" EVENTCAP_TEST_GPU=1 \
	$(GPU_PYTHON) -m pytest tests/models/test_speed.py -k on_a_gpu

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --package eventcap

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format --quiet .
