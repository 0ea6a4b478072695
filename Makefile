PYTHON ?= python3
BIN := .venv/bin
PEERS := build/peers

.PHONY: demo test lint bench bench-gpu

demo: .venv/ready
	$(BIN)/ratesim reproduce emergent-pc --out out/emergent-pc

test: .venv/ready
	$(BIN)/pytest -n auto --dist worksteal

lint: .venv/ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	.ci/typecheck

bench: .venv/ready $(PEERS)/ready
	$(BIN)/python benchmarks/compare.py --peers $(PEERS)/bin/python
	$(BIN)/python benchmarks/wide.py --peers $(PEERS)/bin/python
	$(BIN)/python benchmarks/fitting.py --peers $(PEERS)/bin/python
	$(BIN)/python benchmarks/training.py
	$(BIN)/python benchmarks/sdpc.py
	$(BIN)/python benchmarks/stepping.py
	OMP_NUM_THREADS=1 $(BIN)/python benchmarks/dynamics.py

bench-gpu: .venv/ready
	timeout 180 $(BIN)/pytest -n 4 tests/engine/test_cuda.py tests/engine/test_triton.py; \
	tests=$$?; $(BIN)/python benchmarks/gpu.py && exit $$tests

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

$(PEERS)/ready: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet --requirement $<
	$(PEERS)/bin/pip install --quiet --no-deps neurolib==0.6.2
	touch $@
