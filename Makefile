# Every target sets up what it needs in .venv, except on a GPU machine that was given wheels.
PYTHON ?= python3
BIN := .venv/bin
# With CONSTRAINTS=/dev/null, a new .venv gets the newest releases.
export CONSTRAINTS ?= constraints.txt
INSTALL := $(BIN)/python -m pip install --quiet --constraint $(CONSTRAINTS)
PARALLEL := -n auto --maxprocesses 8 --dist loadfile

# The tests start hundreds of processes, and each would compile the sources again.
unexport PYTHONDONTWRITEBYTECODE

# For `make gpu-wheels`: the GPU machine's version of Python, and its `uname -m`.
GPU_PYTHON ?= 3.12
GPU_MACHINE ?= x86_64
GPU_WHEELS ?= .gpu-wheels
# Only these files are collected, since importing the others takes long and needs more libraries.
GPU_TESTS ?= $(sort $(shell grep -rl 'mark\.gpu' tests --include='test_*.py' --exclude-dir=integrations))

ifeq ($(wildcard $(GPU_WHEELS)/*.whl),)
GPU_SETUP := .venv/.dev
ON_GPU := $(BIN)/python
else
GPU_SETUP := .venv-gpu/.unpacked
ON_GPU := PYTHONPATH="$(CURDIR):$(CURDIR)/.venv-gpu$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON)
endif

.PHONY: demo test-quick test test-gpusim test-slow test-cluster test-nfs
.PHONY: test-integrations test-integrations-gpusim test-install
.PHONY: gpu gpu-test gpu-bench gpu-wheels lint format bench bench-all soak

demo: .venv/.core
	$(BIN)/python -m resume.demo

test-quick: .venv/.dev
	$(BIN)/python -m pytest -q $(PARALLEL) -p tests.support.quick

test: .venv/.dev
	$(BIN)/pytest -q $(PARALLEL)

test-gpusim: .venv/.dev
	$(BIN)/python -m tests.gpusim.schedules $(GPU_TESTS)

test-slow: .venv/.dev
	$(BIN)/pytest -q $(PARALLEL) -m slow --ignore tests/cluster

test-cluster: .venv/.dev
	$(BIN)/pytest -q -m slow tests/cluster

test-nfs: .venv/.dev
	$(BIN)/pytest -q -m nfs tests/backends/nfs

test-integrations: .venv/.dev
	$(BIN)/python tests/integrations/run

test-integrations-gpusim: .venv/.dev
	$(BIN)/python tests/integrations/run --gpusim

test-install: .venv/.dev
	$(BIN)/pytest -q -m install tests/test_install.py

# One after the other, also under `make -j`.
gpu: gpu-test
	$(MAKE) gpu-bench

# The machine's own plugins may not fit this pytest.
gpu-test: $(GPU_SETUP)
	$(ON_GPU) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch sees no GPU.")'
	$(ON_GPU) -m pytest -q --disable-plugin-autoload -p pytest_timeout -p tests.support.importable -m gpu $(GPU_TESTS)

gpu-bench: $(GPU_SETUP)
	$(ON_GPU) -m benchmarks.gpu

gpu-wheels:
	$(PYTHON) -m harness.wheels download $(GPU_WHEELS) \
		--python $(GPU_PYTHON) --machine $(GPU_MACHINE) --constraints $(CONSTRAINTS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

bench: .venv/.bench
	$(BIN)/python -m benchmarks.storage large many
	$(BIN)/python -m benchmarks.storage --s3 large
	$(BIN)/python -m benchmarks.training
	$(BIN)/python tests/integrations/run --bench

bench-all: bench
	$(BIN)/python -m benchmarks.storage tiny swarm giant bfloat16 transposed --only ckptio,raw,safe,torch.save
	$(BIN)/python -m benchmarks.storage --s3 --latency 30 large
	for name in overhead ranks recovery goodput nfs growth scale loaders formats convert transforms command_line; do $(BIN)/python -m benchmarks.$$name || exit; done

soak: .venv/.bench
	$(BIN)/python -m benchmarks.soak
	$(BIN)/python -m benchmarks.faults

.venv-gpu/.unpacked: $(wildcard $(GPU_WHEELS)/*.whl)
	$(PYTHON) -m harness.wheels unpack $(GPU_WHEELS) .venv-gpu
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/.dev .venv/.bench: .venv/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[$*]'
	touch $@ .venv/.dev .venv/.core
