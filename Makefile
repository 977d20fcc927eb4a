# Tests start hundreds of processes, and each would compile the sources again.
unexport PYTHONDONTWRITEBYTECODE

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check
# Each file stays in one process, where its tests share servers.
PARALLEL ?= --numprocesses 2 --dist loadfile
PROTOS := $(wildcard protos/bnserve_protos/*/*.proto)

.PHONY: demo test test-oldest test-conda lint stubs check-stubs bench soak test-gpu

demo: $(VENV)/.demo
	$(BIN)/python examples/digits.py

test: $(VENV)/.dev
	$(BIN)/pytest $(PARALLEL)

# The other files are left out by name, as some import what these environments lack.
QUICK = -m quick $(shell grep -rl --include='test_*.py' mark.quick tests)

test-oldest test-conda: test-%: $(VENV)-%/.ready
	$(VENV)-$*/bin/pytest $(PARALLEL) $(QUICK)

lint: $(VENV)/.dev check-stubs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint protos

bench: $(VENV)/.dev $(VENV)-triton/.ready
	$(BIN)/python -m benchmarks.kernels --chart build/kernels.png
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.accuracy
	$(BIN)/python -m benchmarks.service --triton $(VENV)-triton/bin/python --chart build/service.png
	$(BIN)/python -m benchmarks.rest --triton $(VENV)-triton/bin/python
	$(BIN)/python -m benchmarks.streaming
	$(BIN)/python -m benchmarks.network
	$(BIN)/python -m benchmarks.interfaces
	$(BIN)/python -m benchmarks.training
	$(BIN)/python -m benchmarks.normalizers
	$(BIN)/python -m benchmarks.sizing

soak: $(VENV)/.dev
	$(BIN)/python -m benchmarks.soak

# On a machine with an NVIDIA GPU: the kernel and service suites on it, and then its benchmark.
test-gpu: $(VENV)/.dev
	BNSERVE_TEST_DEVICE=cuda $(BIN)/pytest tests/kernels tests/service
	$(BIN)/python -m benchmarks.cuda

# Stubs come from the oldest grpcio and protobuf that the package admits, as newer runtimes read
# older stubs and not the other way round.
STUBS_OUT ?= protos
stubs: $(VENV)-stubs/.ready
	PATH="$(abspath $(VENV)-stubs/bin):$$PATH" python -m grpc_tools.protoc -I protos \
		--python_out=$(STUBS_OUT) --mypy_out=quiet:$(STUBS_OUT) $(PROTOS)
	PATH="$(abspath $(VENV)-stubs/bin):$$PATH" python -m grpc_tools.protoc -I protos \
		--grpc_python_out=$(STUBS_OUT) --mypy_grpc_out=quiet:$(STUBS_OUT) \
		$(wildcard protos/bnserve_protos/v1/*_service.proto)

check-stubs:
	rm -rf build/stubs && mkdir -p build/stubs
	$(MAKE) stubs STUBS_OUT=build/stubs
	diff -r -x '*.proto' -x __init__.py -x __pycache__ -x wire -x py.typed \
		build/stubs/bnserve_protos protos/bnserve_protos

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) -c constraints.txt -e '.[demo]'
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) -c constraints.txt -e '.[dev]'
	@# Its own requirements would downgrade ml_dtypes, which it works well without.
	$(PIP) -c constraints.txt --no-deps tritonclient
	touch $@

$(VENV)-oldest/.ready: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python .ci/oldest.py > $(@D)/constraints.txt
	$(@D)/bin/pip install --quiet -c $(@D)/constraints.txt -e '.[quick]'
	touch $@

# conda-forge builds Python for old systems, so it lacks some of `os` and `fcntl`.
$(VENV)-conda/.ready: pyproject.toml
	micromamba create --yes --quiet --prefix $(abspath $(@D)) --channel conda-forge python pip
	$(@D)/bin/pip install --quiet -e '.[quick]'
	touch $@

# Triton's wheel needs NumPy 1.
$(VENV)-triton/.ready:
	$(PYTHON) -m venv $(VENV)-triton
	$(VENV)-triton/bin/pip install --quiet nvidia-pytriton==0.7.0
	touch $@

$(VENV)-stubs/.ready:
	$(PYTHON) -m venv $(VENV)-stubs
	$(VENV)-stubs/bin/pip install --quiet grpcio-tools==1.76.0 protobuf==6.33.6 mypy-protobuf==5.1.0
	touch $@
