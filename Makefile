PYTHON ?= python3
BIN := .venv/bin
# Tiny models gain nothing from threads, so the tests share the cores between processes.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses logical --maxprocesses 4 --dist worksteal

# A copy of WikiText-2 beside the checkout is used in place of the hub's.
WIKITEXT2 := $(abspath $(wildcard ../shared/data/wikitext-2-raw))
ifneq ($(WIKITEXT2),)
export QWORKBENCH_WIKITEXT2 ?= $(WIKITEXT2)
endif

# The other tools that `make interop` checks against. To use one that you have, name it: make interop LLAMA_CPP=...
export LLAMA_CPP ?= build/interop/llama/bin
export OLLAMA ?= build/interop/ollama/bin/ollama
export VLLM_PYTHON ?= build/interop/vllm/bin/python
export GPTQMODEL_PYTHON ?= build/interop/gptqmodel/bin/python
export LLMCOMPRESSOR_PYTHON ?= build/interop/llmcompressor/bin/python

.PHONY: run test quick interop lint docs install

run: install
	$(BIN)/qworkbench $(ARGS)

test: lint
	$(PYTEST)

# Without real models, browsers and fresh installations.
quick: lint
	$(PYTEST) -m "not slow"

# The first line checks stock transformers, and the second the other tools.
interop: install $(LLAMA_CPP) $(OLLAMA) $(VLLM_PYTHON) $(GPTQMODEL_PYTHON) $(LLMCOMPRESSOR_PYTHON)
	$(PYTEST) tests/formats/test_formats.py tests/formats/test_layouts.py tests/formats/test_gguf.py tests/formats/test_trial.py -k transformers
	$(BIN)/pytest tests/interop/check_*.py

build/interop/llama/bin:
	micromamba create --yes --prefix $(abspath build/interop/llama) --override-channels --channel conda-forge 'llama.cpp=9222=cpu*'

build/interop/ollama/bin/ollama:
	micromamba create --yes --prefix $(abspath build/interop/ollama) --override-channels --channel conda-forge 'ollama=0.24.0=cpu*'

# Each has an environment of its own, since their requirements clash. A failed installation is not left behind.
# Only vLLM's loaders are run, on a CPU, so it goes without its own torch and the packages of its GPU kernels.
VLLM_WITHOUT := torch|PyNv|flashinfer|tilelang|nvidia|nvtx|fastsafe|instant|quack|tokenspeed|humming|apache-tvm
build/interop/vllm/bin/python:
	$(PYTHON) -m venv build/interop/vllm
	$@ -m pip install torch==2.13.0 && $@ -m pip install --no-deps vllm==0.35.0 \
		&& $@ -c 'from importlib.metadata import requires; print(*requires("vllm"), sep="\n")' \
		| grep -vE 'extra ==|^($(VLLM_WITHOUT))' > build/interop/vllm/requirements.txt \
		&& $@ -m pip install torch==2.13.0 --requirement build/interop/vllm/requirements.txt || (rm $@; false)

# GPTQModel asks for a later torch than it needs, so its requirements go in by name.
build/interop/gptqmodel/bin/python:
	$(PYTHON) -m venv build/interop/gptqmodel
	$@ -m pip install torch==2.13.0 && $@ -m pip install --no-deps gptqmodel==7.7.0 && $@ -m pip install torch==2.13.0 \
		accelerate transformers threadpoolctl device-smi protobuf pillow requests pypcre tokenicer logbar ninja maturin \
		datasets torchao defuser optimum || (rm $@; false)

build/interop/llmcompressor/bin/python:
	$(PYTHON) -m venv build/interop/llmcompressor
	$@ -m pip install torch==2.13.0 && $@ -m pip install llmcompressor==0.15.0 || (rm $@; false)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The manual and the API reference, as a site under build/.
docs: install
	$(BIN)/mkdocs build --strict

install: .venv/installed

# torch goes in first, at the tested version, so that no other package chooses one.
.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install torch==2.13.0
	$(BIN)/pip install --editable ".[dev]"
	$(BIN)/pip install --no-deps --no-warn-conflicts "chardet>=7.8"  # lm-eval's table writer asks for 6, and works with 7
	touch $@
