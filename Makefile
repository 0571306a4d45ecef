# Every target first makes the virtual environment, at the versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
ARGS ?=
# Which vLLM, SGLang and TRL `make test-peers` uses: the newest or oldest that Refit supports, or the newest on the index.
RELEASES ?= newest

BIN := $(abspath $(VENV))/bin
INSTALL := "$(BIN)/uv" pip install --quiet --python "$(BIN)/python" -c constraints.txt
SLOW := tests/stages/nixl tests/stages/announce tests/stages/weights/test_sharding.py tests/test_notebooks.py \
	tests/pipeline/cli/bench tests/pipeline/cli/test_demo.py tests/pipeline/cli/test_kills.py \
	tests/pipeline/launch/test_local.py tests/pipeline/memory/test_triton.py tests/pipeline/recovery/test_long_run.py \
	tests/simulation

export PATH := $(BIN):$(PATH)
export UV_NATIVE_TLS ?= 1
# Without cached bytecode, every process that imports torch takes several times as long to start.
export UV_COMPILE_BYTECODE := 1
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help demo test test-slow lint peers test-peers bench gpu-check gpu-wheels wheel-check

help:  ## this list
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-12s %s\n", $$1, $$2 }' Makefile

demo: $(VENV)/.refit  ## a real RL loop; ARGS='generators=3' passes overrides
	"$(BIN)/refit" demo $(ARGS)

test: $(VENV)/.dev  ## the quick tests, which need only pip packages; ARGS goes to pytest
	OMP_NUM_THREADS=1 "$(BIN)/pytest" $(addprefix --ignore=,tests/peers $(SLOW)) -n 2 --dist loadfile $(ARGS)

test-slow: $(VENV)/.dev  ## those that start many processes or interpret GPU kernels; they too need only pip packages
	OMP_NUM_THREADS=1 "$(BIN)/pytest" $(SLOW) -n 2 --dist loadfile $(ARGS)

lint: $(VENV)/.dev  ## ruff, mypy and import-linter
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

peers: $(VENV)/.dev
	@for script in tests/peers/setup/*.sh; do echo "$$script"; bash "$$script" "$(abspath $(VENV))" "$(RELEASES)" || exit; done

test-peers: peers  ## install the heavy real components, and test against them; RELEASES=newest|oldest|index
	"$(BIN)/pytest" tests/peers --releases "$(RELEASES)" $(ARGS)

wheel-check: $(VENV)/.dev  ## install from a wheel and from a git URL, and run outside the checkout
	"$(BIN)/pytest" tests/installed.py $(ARGS)

bench: $(VENV)/.dev  ## measure beside the alternatives, and write the figures into the docs
	bash tests/tools/bench.sh "$(abspath $(VENV))" $(ARGS)

# With wheels/, it makes no virtual environment and needs no network: PYTHON must have torch and Triton.
CARRIED := $(wildcard wheels/*.whl)
gpu-check: $(if $(CARRIED),,$(VENV)/.dev)  ## on a GPU: its tests and its benchmark, within a time limit
	$(if $(CARRIED),$(PYTHON),"$(BIN)/python") -m tests.tools.gpu_check $(ARGS)

gpu-wheels:  ## gather in wheels/ what gpu-check needs on a host with no network; ARGS goes to pip download
	$(PYTHON) -m tests.tools.gpu_check --gather-wheels $(ARGS)

# pip installs torch, so that the build which this machine's pip settings choose is the one used.
$(VENV)/.torch: constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Python 3.11 or later is needed: make PYTHON=python3.11")'
	test -x "$(BIN)/python" || $(PYTHON) -m venv "$(VENV)"
	"$(BIN)/python" -m pip install --quiet --no-deps -c constraints.txt torch uv
	@touch "$@"

$(VENV)/.refit: $(VENV)/.torch pyproject.toml
	$(INSTALL) -e '.[hf]'
	@touch "$@"

$(VENV)/.dev: $(VENV)/.torch pyproject.toml
	$(INSTALL) -e '.[dev]'
	@touch "$(VENV)/.refit" "$@"
