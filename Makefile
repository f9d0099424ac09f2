PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
CUPY ?= cupy-cuda13x
GPU_PYTHON ?= $(BIN)/python
SUDO = $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: demo test test-cluster gpu-check lint bench clean

demo: $(VENV)/.has-package
	$(BIN)/tilerank demo

# Tests start hundreds of processes, which may be forbidden to cache what they compile.
test: lint $(VENV)/real-cupy
	$(BIN)/python -m compileall -q src/tilerank src/tilerank/pipelines/ src/tilerank/storage/ src/tilerank/cluster/
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

# Needs root, for network namespaces. It installs what is missing from Debian's packages.
test-cluster: $(VENV)/.has-dev
	$(SUDO) sh -c 'for program in ip ss munged slurmctld slurmd sbatch; do command -v $$program; done \
		| wc -l | grep -qx 6 || { apt-get update -qq && DEBIAN_FRONTEND=noninteractive \
		apt-get install -qq -y --no-install-recommends iproute2 munge slurmctld slurmd slurm-client; }'
	$(SUDO) $(BIN)/pytest -p no:cacheprovider tests/sites

# With GPU_PYTHON=python3, it uses an environment that has tilerank[models], CuPy, pytest, hypothesis.
gpu-check: $(if $(filter $(BIN)/python,$(GPU_PYTHON)),$(VENV)/.has-cupy)
	$(GPU_PYTHON) -m tilerank doctor
	$(GPU_PYTHON) benchmarks/gpu.py
	$(GPU_PYTHON) benchmarks/models_gpu.py
	$(GPU_PYTHON) -m pytest tests/cluster/gpu

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# With MODEL_DATA=DIR, the networks too; benchmarks/models.py says what DIR holds.
bench: $(VENV)/.has-bench $(if $(MODEL_DATA),$(VENV)/.has-models)
	$(BIN)/python benchmarks/product.py
	$(BIN)/python benchmarks/compression.py
	$(BIN)/python benchmarks/cluster.py
	$(BIN)/python benchmarks/files.py
	$(BIN)/python benchmarks/similarity.py
	$(if $(MODEL_DATA),$(BIN)/python benchmarks/models.py --data $(MODEL_DATA))

clean:
	rm -rf $(VENV) dist .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tilerank needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-package: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

# Unpacked where nothing imports it, for the test of the double's signatures.
$(VENV)/real-cupy: | $(BIN)/pip
	$(BIN)/pip install --quiet --no-deps --no-compile --target $@ $(CUPY) cuda-pathfinder \
		|| echo "There is no CuPy for this system, so the test of its signatures is skipped."

$(VENV)/.has-cupy: $(VENV)/.has-dev
	$(BIN)/pip install --quiet '$(CUPY)[ctk]'
	@touch $@

$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	@touch $@
