PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
STUBS ?= .
UV := $(BIN)/uv --quiet
# For .venv-gpu and .venv-floors, which share one download of torch (3 GB) through the cache of uv.
PYTHON312 ?= 3.12
REPORT ?= gpu-report
WHEELS ?= .whl
# The Python of the GPU machine that `make wheels` fetches for.
WHEELS_PYTHON ?= 3.12
# Quick tests that between them reach every direct dependency.
FLOOR_TESTS := tests/test_hub.py tests/test_serving.py tests/tokenizer/test_mislabelled.py \
  tests/tokenizer/test_chat.py tests/gateway/test_operations.py tests/gateway/test_requests.py \
  tests/gateway/test_routes.py tests/gateway/test_fields.py tests/gateway/test_lifecycle.py \
  tests/gateway/test_streams.py tests/generator/test_loading.py tests/generator/test_grammar.py \
  tests/generator/kernels/test_reference.py tests/e2e/test_scoring.py

.PHONY: install serve test test-floors check-cuda gpu wheels rehearse-gpu bench bench-scoring lint format stubs

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable '.[generator]'
	touch $@

.venv/.installed-dev: .venv/.installed
	$(PIP) --editable '.[generator,train,dev]'
	touch $@

.venv/.installed-cuda: .venv/.installed-dev
	$(PIP) --editable '.[generator,train,dev,cuda]'
	touch $@

# It compiles llama.cpp for this CPU, which takes some minutes.
.venv/.installed-bench: .venv/.installed
	$(PIP) --editable '.[generator,bench]'
	touch $@

# A GPU machine's packages, with no Lockstep among them. Nothing here follows pyproject.toml.
.venv-gpu/.installed: .ci/gpu-machine.txt | .venv/.installed-dev
	$(UV) venv --clear --python $(PYTHON312) .venv-gpu
	$(UV) pip sync --python .venv-gpu .ci/gpu-machine.txt
	touch $@

# Each direct dependency at its floor, and the rest as they were on one day.
.venv-floors/.installed: pyproject.toml | .venv/.installed-dev
	$(UV) venv --clear --python $(PYTHON312) .venv-floors
	sed -n 's/^  "\([^"]*\)>=\([0-9.]*\)",.*/\1==\2/p' pyproject.toml > .venv-floors/floors.txt
	$(UV) pip install --python .venv-floors --exclude-newer 2026-12-25 \
	  --constraint .venv-floors/floors.txt --editable '.[generator]' \
	  hypothesis jsonschema openai pytest pytest-timeout pytest-xdist scipy trustme
	touch $@

# make serve ARGS="HuggingFaceTB/SmolLM2-360M-Instruct --port 8080"
serve: install
	exec $(BIN)/lockstep serve $(ARGS)

# Tests start many processes. Under PYTHONDONTWRITEBYTECODE each would compile the source again.
test: .venv/.installed-dev
	$(BIN)/python -m compileall -q lockstep lockstep_command gateway generator_svc tokenizer_svc
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

test-floors: .venv-floors/.installed
	.venv-floors/bin/pytest --numprocesses 2 --dist loadfile $(FLOOR_TESTS) $(ARGS)

# On a GPU if there is one, else on Triton's interpreter.
check-cuda: .venv/.installed-cuda
	$(BIN)/pytest --device cuda tests/generator/kernels/test_invariance.py \
	  tests/generator/kernels/test_reference.py tests/generator/kernels/test_masks.py \
	  tests/generator/kernels/test_packing.py tests/generator/kernels/test_quantized.py \
	  tests/generator/kernels/test_lora.py tests/generator/test_self_test.py \
	  tests/generator/kernels/test_experts.py tests/generator/kernels/test_delta_net.py \
	  tests/generator/ranks/test_shards.py tests/generator/cuda $(ARGS)

# It installs and downloads nothing: make gpu REPORT=/tmp/out STEPS="bits benchmark"
gpu:
	$(PYTHON) -m tests.gpu --report '$(REPORT)' --wheels '$(WHEELS)' --steps $(STEPS)

# What the services need and a PyTorch image lacks, to bring to a GPU machine with no network.
# pip takes only the exact platform tags that it is given.
wheels:
	rm -f '$(WHEELS)'/*.whl
	$(PYTHON) -m pip download --quiet --dest '$(WHEELS)' --constraint constraints.txt \
	  --only-binary :all: --python-version $(WHEELS_PYTHON) --platform manylinux2014_x86_64 \
	  $(foreach minor,17 24 26 27 28 31,--platform manylinux_2_$(minor)_x86_64) \
	  fastapi grpcio-health-checking grpcio-reflection httptools llguidance orjson \
	  prometheus-client uvicorn uvloop

# `make gpu` on a GPU machine's packages: as they are, then the services with the wheels added.
rehearse-gpu: .venv-gpu/.installed
	$(MAKE) gpu PYTHON=.venv-gpu/bin/python WHEELS=.venv-gpu/no-wheels
	$(MAKE) wheels PYTHON=.venv-gpu/bin/python WHEELS=.venv-gpu/wheels
	$(MAKE) gpu PYTHON=.venv-gpu/bin/python WHEELS=.venv-gpu/wheels STEPS=services \
	  REPORT='$(REPORT)/with-wheels'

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
