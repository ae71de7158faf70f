PYTHON ?= python3
# For check-versions: the oldest supported Python, and the newest that Ray has wheels for.
OLDEST_PYTHON ?= python3.11
NEWEST_PYTHON ?= python3.14
VENV ?= .venv
BIN := $(VENV)/bin
PROTOS_VENV := .venv-protos
PROTO_OUT ?= client
TEST_WORKERS ?= 2
# By file, since the tests of one file share a cluster.
IN_PARALLEL := --numprocesses $(TEST_WORKERS) --dist loadfile

.PHONY: demo test test-slow test-deploy lint protos check-protos check-install check-versions chaos simulate bench

demo: $(VENV)/.installed
	$(BIN)/psctl demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest $(IN_PARALLEL) -m "not slow and not docker"

test-slow: $(VENV)/.installed-dev
	$(BIN)/pytest $(IN_PARALLEL) -m slow

test-deploy: $(VENV)/.installed-dev
	docker info >/dev/null
	$(BIN)/pytest -m docker

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

protos: $(PROTOS_VENV)/.installed
	$(PROTOS_VENV)/bin/python -m grpc_tools.protoc -Iprotos --plugin=$(PROTOS_VENV)/bin/protoc-gen-mypy \
		--python_out=$(PROTO_OUT) --mypy_out=quiet:$(PROTO_OUT) --grpc_python_out=$(PROTO_OUT) \
		protos/embedps/v1/*.proto

check-protos: $(PROTOS_VENV)/.installed
	@fresh=$$(mktemp -d) && trap 'rm -rf "$$fresh"' EXIT && $(MAKE) -s protos PROTO_OUT="$$fresh" && \
		diff -r -x __pycache__ -x __init__.py "$$fresh/embedps/v1" client/embedps/v1 || \
		{ echo "The generated code is stale: run make protos."; exit 1; }

check-install: | $(BIN)/python
	.ci/check-install $(abspath $(BIN))/python

check-versions:
	@for python in $(OLDEST_PYTHON) $(NEWEST_PYTHON); do $$python --version >/dev/null || \
		{ echo "Set OLDEST_PYTHON to a Python 3.11 and NEWEST_PYTHON to a Python 3.14."; exit 1; }; done
	PYTEST_ADDOPTS="$(IN_PARALLEL)" .ci/check-versions $(OLDEST_PYTHON) --constraint constraints-floors.txt
	PYTEST_ADDOPTS="$(IN_PARALLEL)" .ci/check-versions $(NEWEST_PYTHON)

chaos: $(VENV)/.installed-dev
	$(BIN)/python -m tests.durability.chaos --faults 200
	$(BIN)/python -m tests.durability.chaos --faults 300 --replicas 2
	$(BIN)/python -m tests.durability.chaos --scale

simulate: $(VENV)/.installed-dev
	$(BIN)/python -m tests.simulation.seeds --seeds 10000

bench: $(VENV)/.installed-bench .venv-tfra
	$(BIN)/python -m benchmarks

.venv-tfra:
	benchmarks/make-tfra-env.sh

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(PROTOS_VENV)/.installed: protos/generator.txt
	$(PYTHON) -m venv --clear $(PROTOS_VENV)
	$(PROTOS_VENV)/bin/python -m pip install --quiet --only-binary :all: -r $<
	touch $@

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -c constraints.txt -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -c constraints.txt -e ".[dev,torch]"
	$(BIN)/python -m pip install -c constraints.txt --no-deps torchrec
	touch $@ $(VENV)/.installed

$(VENV)/.installed-bench: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -c constraints.txt -e ".[bench]"
	touch $@
