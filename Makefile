# PYTHON is an interpreter with PyTorch; by default, tools/setup creates one.
PYTHON ?= $(CURDIR)/.deps/python/bin/python
CMAKE_FLAGS ?=
BENCH ?=
export PYTHON
export PATH := $(CURDIR)/.deps/bin:$(PATH)

.PHONY: build demo test test-gpu lint format bench docs configure build-all
.NOTPARALLEL:

build: configure
	cmake --build build --target meshwright meshwright-opt meshwright-lsp

demo: configure
	cmake --build build --target meshwright
	@examples/demo/run

test: build-all
	ctest --test-dir build --parallel 2 --output-on-failure --no-tests=error

test-gpu: build-all
	$(PYTHON) tools/test_gpu.py

lint:
	@tools/setup test lint
	$(PYTHON) tools/lint.py

format:
	@tools/setup lint
	$(PYTHON) tools/lint.py --fix clang-format ruff

bench: build
	@tools/setup bench
	$(PYTHON) benchmarks/bench.py $(BENCH)

docs:
	@tools/setup
	python3 tools/reference.py

configure:
	@tools/setup
	cmake --preset default $(CMAKE_FLAGS)

build-all:
	@tools/setup test
	cmake --preset default -DMESHWRIGHT_PYTHON="$$(command -v $(PYTHON))" $(CMAKE_FLAGS)
	cmake --build build
