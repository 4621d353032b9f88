# Every target sets up what it needs. PYTHON is the interpreter that makes the environment.
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
.PHONY: demo test lint bench kernel-check gpu-check

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/dev-ready: .venv/ready
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: RUN := runs/demo-$(shell date +%Y%m%d-%H%M%S)
demo: .venv/ready
	$(BIN)/ganforge train demo --size 32 --minutes 3 --out $(RUN)
	$(BIN)/ganforge export $(RUN)
	$(BIN)/ganforge sample $(RUN)/generator.onnx --count 64 --grid --out $(RUN)/demo.png

test: lint docs/examples/node_modules
	OMP_WAIT_POLICY=passive $(BIN)/pytest --quiet --numprocesses 2 --dist loadgroup

# Without npm, the tests of the JavaScript examples skip.
docs/examples/node_modules: docs/examples/package.json
	if command -v npm >/dev/null; then cd docs/examples && npm install --silent --no-audit && touch node_modules; fi

# mypy needs the packages under their installed names, which links give it.
lint: .venv/dev-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/types && mkdir -p build/types/ganforge
	ln -s "$(CURDIR)"/engine/* "$(CURDIR)/kernels" "$(CURDIR)/export" build/types/ganforge/
	MYPYPATH=build/types:docs/examples $(BIN)/mypy -p ganforge -p bench -m own_networks

bench: .venv/ready
	$(BIN)/python bench/run.py

kernel-check: .venv/dev-ready
	$(BIN)/pytest --quiet --numprocesses 2 -m triton
	$(BIN)/pytest --quiet --numprocesses 2 --exhaustive tests/nullgpu
	$(BIN)/python -m bench.kernel_check

# With a PYTHON that already has the dependencies, this needs no network.
gpu-check:
	@if $(PYTHON) -c 'import torch, triton, xdist' 2>/dev/null; then \
		$(PYTHON) -m pip install --quiet --no-deps --no-build-isolation --ignore-requires-python --editable . && \
		$(PYTHON) -m bench.gpu_check $(FLAGS); \
	else \
		$(MAKE) .venv/dev-ready && $(BIN)/python -m bench.gpu_check $(FLAGS); \
	fi
