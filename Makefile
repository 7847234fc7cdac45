PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
STUBS ?= .

.PHONY: install serve test check-cuda bench bench-scoring lint format stubs

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable '.[generator]'
	touch $@

.venv/.installed-dev: .venv/.installed
	$(PIP) --editable '.[generator,dev]'
	touch $@

.venv/.installed-cuda: .venv/.installed-dev
	$(PIP) --editable '.[generator,dev,cuda]'
	touch $@

# It compiles llama.cpp for this CPU, which takes some minutes.
.venv/.installed-bench: .venv/.installed
	$(PIP) --editable '.[generator,bench]'
	touch $@

# make serve ARGS="HuggingFaceTB/SmolLM2-360M-Instruct --port 8080"
serve: install
	exec $(BIN)/lockstep serve $(ARGS)

test: .venv/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

# On a GPU if there is one, else on Triton's interpreter.
check-cuda: .venv/.installed-cuda
	$(BIN)/pytest --device cuda tests/generator/kernels/test_invariance.py \
	  tests/generator/kernels/test_reference.py tests/generator/kernels/test_masks.py \
	  tests/generator/test_self_test.py \
	  tests/generator/cuda $(ARGS)

# make bench ARGS="greedy edits --url http://127.0.0.1:8080"
bench: .venv/.installed-bench
	$(BIN)/python -m benchmarks.speed $(ARGS)

bench-scoring: .venv/.installed-bench
	$(BIN)/python -m benchmarks.scoring $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint protos
	@fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && $(MAKE) -s stubs STUBS="$$fresh" && \
	  diff -r -x __init__.py -x __pycache__ "$$fresh/lockstep/v1" lockstep/v1 || \
	  { echo "The stubs in lockstep/v1 are stale: run make stubs."; exit 1; }

format: .venv/.installed-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

stubs: .venv/.installed-dev
	PATH="$(CURDIR)/$(BIN):$$PATH" python -m grpc_tools.protoc -I protos \
	  --python_out=$(STUBS) --grpc_python_out=$(STUBS) \
	  --mypy_out=quiet:$(STUBS) --mypy_grpc_out=quiet:$(STUBS) protos/lockstep/v1/*.proto
