PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
# The test models are too small to keep two threads busy. And glibc would give their tensors'
# memory back to the kernel after every layer.
LEAN := OMP_NUM_THREADS=1 MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=1073741824

.PHONY: demo test test-all test-lowest test-replicas test-comfyui test-gpu lint testbed

demo: $(READY)
	$(BIN)/prss demo

test: $(READY)
	$(LEAN) $(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not slow$(if $(LONG),, and not long)'

test-all: $(READY)
	$(LEAN) $(BIN)/pytest --numprocesses 2 --dist worksteal

# The same tests, on the lowest versions that pyproject.toml allows.
test-lowest: build/lowest/.ready
	$(LEAN) build/lowest/bin/pytest --numprocesses 2 --dist worksteal

# With no network but loopback, since Ray looks for cloud providers' metadata services.
test-replicas: $(READY)
	$(BIN)/pip install --quiet --constraint requirements-dev.txt --editable '.[replicas]'
	OMP_NUM_THREADS=1 unshare --net --map-root-user \
		sh -c 'ip link set lo up && $(BIN)/pytest -s tests/apart/test_replicas.py'

# COMFYUI is a checkout of it, and COMFYUI_PYTHON a Python with its requirements and prss.
test-comfyui: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest -s tests/apart/test_comfyui.py

test-gpu: $(READY)
	$(BIN)/pytest tests/apart/test_gpu.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo --no-cache

testbed: $(READY)
	$(BIN)/python -m prss.testbed.recipe

$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --requirement requirements-dev.txt --editable '.[serve]'
	touch $@

build/lowest/.ready: pyproject.toml
	$(PYTHON) -m venv --clear build/lowest
	build/lowest/bin/pip install --quiet uv
	build/lowest/bin/uv pip install --quiet --python build/lowest --resolution lowest-direct \
		--editable '.[serve,formats]'
	build/lowest/bin/uv pip install --quiet --python build/lowest \
		hatchling hypothesis playwright psutil pytest pytest-xdist requests
	touch $@
