PYTHON ?= python3
BIN := .venv/bin
GPU_ENV := .venv/gpu
GPU_PYTHON ?= $(GPU_ENV)/bin/python
LLAMA := $(CURDIR)/.venv/llama

.PHONY: install llama-server peers demo test test-extras test-gpu lint clean

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[agents,bench,openai,quant,ray,tokens]" --group dev
	touch $@

# Later builds lack the converter that the tests use.
llama-server: install
	micromamba create --yes --quiet --prefix "$(LLAMA)" --channel conda-forge llama.cpp=8646

# The libraries that `croq bench run speed` is timed against. torchsort compiles against torch, and
# fails on a CPU build of it if a CUDA compiler is on the path. torchcp would add torchvision, which
# it does not use, and whose mismatched build breaks transformers.
peers: install
	PATH=/usr/bin:/bin $(BIN)/python -m pip install --constraint constraints.txt --group peers --no-build-isolation
	$(BIN)/python -m pip install --no-deps torchcp

demo: install
	$(BIN)/croq demo

# Small models keep two processes busier than two threads.
test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test-extras: install
	$(BIN)/pytest tests/wheel/in_new_environments.py

# The oldest torch that pyproject.toml allows.
$(GPU_ENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(GPU_ENV)
	$(GPU_ENV)/bin/python -m pip install "torch==2.11.*" --editable ".[quant,tokens]" hypothesis pytest pytest-xdist
	touch $@

# With GPU_PYTHON=python3, it runs in an environment of your own.
test-gpu: $(if $(filter $(GPU_ENV)/%,$(GPU_PYTHON)),$(GPU_ENV)/installed)
	CROQ_FAST_GPU=1 OMP_NUM_THREADS=2 $(GPU_PYTHON) -m pytest --numprocesses 6 --device cuda tests/gpu/on_cuda.py tests/croq/test_forward_pass.py
	$(GPU_PYTHON) -m croq bench run gpu --out "$$(mktemp -d)"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

clean:
	rm -rf .venv
