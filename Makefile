# `make run` and `make test` set up everything that they need, in .venv and build/.

PYTHON ?= python3
RANKS ?= 2
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet
CXX_FILES := $(shell find distops/csrc tests -name '*.cpp' -o -name '*.h')

.PHONY: run test lint format bench faults build clean

run: build .venv/.examples
	$(BIN)/distops run -n $(RANKS) launch/train_digits.py

test: build .venv/.examples .venv/.test
	$(BIN)/pytest

lint: build .venv/.test .venv/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: .venv/.lint
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CXX_FILES)

bench: build
	$(BIN)/python -m benchmarks.collectives

faults: build
	$(BIN)/python -m benchmarks.faults

# Compiled now, so that ranks start quickly even where Python may not write bytecode.
build: .venv/.core
	@$(BIN)/python -m compileall -q distops benchmarks

clean:
	rm -rf .venv build

.venv/.pip:
	$(PYTHON) -m venv .venv
	$(PIP) 'pip>=25.1'
	@touch $@

.venv/.build .venv/.examples .venv/.test .venv/.lint: .venv/.%: pyproject.toml .venv/.pip
	$(PIP) --group $*
	@touch $@

# Without isolation the build folder stays valid, so only changed files are compiled again.
.venv/.core: .venv/.build CMakeLists.txt $(shell find distops/csrc -type f)
	@echo "Building the C++ core"
	PATH="$(CURDIR)/$(BIN):$$PATH" $(PIP) --no-build-isolation --editable .
	@touch $@
