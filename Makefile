PYTHON ?= python3
BIN := .venv/bin
# Tiny models gain nothing from threads, so the tests share the cores between processes.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses logical --maxprocesses 4 --dist worksteal

# A copy of WikiText-2 beside the checkout is used in place of the hub's.
WIKITEXT2 := $(abspath $(wildcard ../shared/data/wikitext-2-raw))
ifneq ($(WIKITEXT2),)
export QWORKBENCH_WIKITEXT2 ?= $(WIKITEXT2)
endif

.PHONY: run test quick lint install

run: install
	$(BIN)/qworkbench $(ARGS)

test: lint
	$(PYTEST)

# Without real models, browsers and fresh installations.
quick: lint
	$(PYTEST) -m "not slow"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: .venv/installed

# torch goes in first, at the tested version, so that no other package chooses one.
.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install torch==2.13.0
	$(BIN)/pip install --editable ".[dev]"
	touch $@
