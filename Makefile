PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PROTO_OUT ?= client

.PHONY: demo test lint protos check-protos check-install chaos bench

demo: $(VENV)/.installed
	$(BIN)/psctl demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

protos: $(VENV)/.installed-dev
	$(BIN)/python -m grpc_tools.protoc -Iprotos --plugin=$(BIN)/protoc-gen-mypy \
		--python_out=$(PROTO_OUT) --mypy_out=quiet:$(PROTO_OUT) --grpc_python_out=$(PROTO_OUT) \
		protos/embedps/v1/*.proto

check-protos: $(VENV)/.installed-dev
	@fresh=$$(mktemp -d) && trap 'rm -rf "$$fresh"' EXIT && $(MAKE) -s protos PROTO_OUT="$$fresh" && \
		diff -r -x __pycache__ -x __init__.py "$$fresh/embedps/v1" client/embedps/v1 || \
		{ echo "The generated code is stale: run make protos."; exit 1; }

check-install: | $(BIN)/python
	.ci/check-install $(abspath $(BIN))/python

chaos: $(VENV)/.installed-dev
	$(BIN)/python -m tests.durability.chaos --kills 200

bench: $(VENV)/.installed-bench .venv-tfra
	$(BIN)/python -m benchmarks

.venv-tfra:
	benchmarks/make-tfra-env.sh

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -c constraints.txt -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -c constraints.txt -e ".[dev,torch]"
	touch $@ $(VENV)/.installed

$(VENV)/.installed-bench: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -c constraints.txt -e ".[bench]"
	touch $@
