PYTHON ?= python3
BIN := .venv/bin
PEERS := build/peers
OLDEST := build/oldest
# The lower bound is 2.11.0, which is gigabytes more to fetch beside the version that `make test` uses.
TORCH ?= 2.13.0

.PHONY: demo test test-generic test-oldest lint docs bench bench-gpu

demo: .venv/ready
	$(BIN)/ratesim reproduce emergent-pc --out out/emergent-pc

test: .venv/ready
	$(BIN)/pytest -n auto --dist worksteal

# The kernels once more, for a processor without AVX or fused multiply-add.
test-generic: .venv/ready
	NUMBA_CPU_NAME=generic $(BIN)/pytest tests/engine/test_generic_cpu.py

test-oldest:
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python .ci/oldest.py > $(OLDEST)/constraints.txt
	$(OLDEST)/bin/pip install --quiet --constraint $(OLDEST)/constraints.txt torch==$(TORCH) --editable ".[test]"
	$(OLDEST)/bin/pytest -n auto --dist worksteal

docs: .venv/ready
	rm -rf build/api && mkdir -p build/api
	cp -r ratesim build/api && cp -r models analyses data build/api/ratesim
	NO_MKDOCS_2_WARNING=1 $(BIN)/python -m mkdocs build --strict
	@echo "Open build/site/index.html. Its search needs a server: python3 -m http.server -b 127.0.0.1 -d build/site"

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
	timeout 180 $(BIN)/pytest -n auto --maxprocesses 14 --dist worksteal tests/engine/test_cuda.py tests/engine/test_triton.py; \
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
