PYTHON ?= python3
CONFIG ?= cartpole
SEEDS ?= 1 2 3
JOBS ?= 1
OUT ?= runs/$(shell echo $(basename $(notdir $(CONFIG))) | tr " " +)-seeds
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadfile
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# .venv's Python if there is one, unless PYTHON is given.
CHECKED_PYTHON := $(or $(and $(filter file,$(origin PYTHON)),$(wildcard $(BIN)/python)),$(PYTHON))

.DEFAULT_GOAL := help
.PHONY: help train seeds test test-system test-all lint format docs results bench gpu-check clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-12s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

train: .venv/.installed ## Train CartPole, or CONFIG=... with ARGS="..."
	$(BIN)/python -m lit_ppo fit $(addprefix --config ,$(CONFIG)) $(ARGS)

seeds: .venv/.installed ## Train CONFIG=... on SEEDS="1 2 3", JOBS at a time, into OUT=..., and report on them
	$(BIN)/python -m lit_ppo sweep $(addprefix --config ,$(CONFIG)) $(ARGS) --seeds "$(SEEDS)" --jobs $(JOBS) --output "$(OUT)"

test: .venv/.installed-dev ## Run the unit, contract and integration tests, with ARGS="..." for pytest
	$(PYTEST) tests/unit tests/contracts tests/integration $(ARGS)

test-system: .venv/.installed-dev ## Run the system tests, which are slow
	$(PYTEST) tests/system $(ARGS)

test-all: test test-system ## Run all tests

lint: .venv/.installed-dev ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.installed-dev ## Fix the style
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

docs: .venv/.installed-docs ## Write the table of keys, and build the manual as a site, in build/site
	$(BIN)/python docs/keys.py
	rm -rf build/manual && mkdir -p build/manual
	tar --exclude=__pycache__ -cf - README.md CHANGELOG.md docs configs examples benchmarks src | tar -xf - -C build/manual
	$(BIN)/python -m mkdocs build

results: .venv/.installed-dev ## Train and score the presets, or those in ARGS="...", and rewrite their rows in docs/results.md (hours; it can be continued)
	$(BIN)/python benchmarks/results.py $(ARGS)

bench: .venv/.installed-bench ## Time ours beside Stable-Baselines3, SBX, Rejax and rsl_rl (an hour, on an idle machine)
	$(BIN)/python benchmarks/speed.py $(ARGS)

gpu-check: ## Check tests, features, a resume and speed on a CUDA GPU, in under 8 minutes; it installs nothing
	$(CHECKED_PYTHON) benchmarks/gpu_check.py $(ARGS)

clean: ## Remove .venv and the caches, but no runs
	rm -rf .venv build dist .hypothesis .*_cache

# torch goes in first and alone, so that no other package chooses its version.
.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) torch
	$(INSTALL) --editable .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(INSTALL) --editable ".[dev]"
	touch $@

.venv/.installed-docs: .venv/.installed
	$(INSTALL) --editable ".[docs]"
	touch $@

.venv/.installed-bench: .venv/.installed-dev
	$(INSTALL) --requirement benchmarks/requirements.txt
	touch $@
