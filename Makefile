PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
CUPY ?= cupy-cuda13x
OTHER_PYTHON ?= python3.13
GPU_PYTHON ?= $(BIN)/python
PYTEST_PARALLEL = $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile
AZURITE = .azurite/node_modules/.bin/azurite-blob
SUDO = $(if $(filter 0,$(shell id -u)),,sudo)
# Unless the programs $(1) are there, install Debian's packages $(2).
provide = PATH="$$PATH:/usr/sbin:/sbin"; for program in $(1); do command -v $$program >/dev/null \
	|| $(SUDO) sh -c 'apt-get update -qq && DEBIAN_FRONTEND=noninteractive \
	apt-get install -qq -y --no-install-recommends $(2)' || exit; done

.PHONY: demo docs notebook notebook-outputs test test-stress test-manual test-versions test-lowest test-azure test-cluster gpu-check compiled lint bench clean

demo: $(VENV)/.has-package
	$(BIN)/tilerank demo

test: lint compiled $(VENV)/real-cupy
	$(PYTEST_PARALLEL) -m 'not stress'

test-stress: compiled
	$(PYTEST_PARALLEL) -m stress

# Tests start hundreds of processes, which may be forbidden to cache what they compile.
compiled: $(VENV)/.has-dev
	$(BIN)/python -m compileall -q src/tilerank src/tilerank/pipelines/ src/tilerank/storage/ src/tilerank/cluster/

notebook: $(VENV)/.has-notebooks $(VENV)/.has-models
	$(BIN)/jupyter lab --ip 127.0.0.1 $(if $(SUDO),,--allow-root) notebooks

# Runs the notebooks at full size, and stores their outputs for readers.
notebook-outputs: $(VENV)/.has-notebooks $(VENV)/.has-models
	$(BIN)/python notebooks/store_outputs.py

# The manual as a site, in site/. Any warning is an error.
docs: $(VENV)/.has-docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs site

# The examples and notebooks, and what a browser shows.
test-manual: $(VENV)/.has-dev $(VENV)/.has-notebooks $(VENV)/.has-browser
	$(call provide,chromium,chromium)
	$(BIN)/pytest tests/manual

# Python 3.11 and 3.13 get different versions of Zarr.
test-versions: $(VENV)/.has-dev
	$(MAKE) PYTHON=$(OTHER_PYTHON) VENV=.venv-other .venv-other/.has-package
	TILERANK_OTHER_PYTHON=$(abspath .venv-other/bin/python) $(BIN)/pytest tests/test_versions.py

# A short job of each kind, with the oldest release of each dependency that pyproject.toml allows.
test-lowest: .venv-lowest/.has-lowest $(AZURITE)
	PYTHONDONTWRITEBYTECODE= TILERANK_AZURITE=$(abspath $(AZURITE)) \
		.venv-lowest/bin/pytest tests/test_every_job.py

test-azure: $(VENV)/.has-dev $(VENV)/.has-azure $(AZURITE)
	TILERANK_AZURITE=$(abspath $(AZURITE)) $(BIN)/pytest tests/storage/remote/test_azure.py

# Needs root, for network namespaces.
test-cluster: $(VENV)/.has-dev
	$(call provide,ip ss munged slurmctld slurmd sbatch,iproute2 munge slurmctld slurmd slurm-client)
	$(SUDO) $(BIN)/pytest -p no:cacheprovider tests/sites

# With GPU_PYTHON=python3, it uses an environment that has tilerank[models], CuPy, pytest, hypothesis.
gpu-check: $(if $(filter $(BIN)/python,$(GPU_PYTHON)),$(VENV)/.has-cupy)
	$(GPU_PYTHON) -m pytest tests/cluster/gpu
	$(GPU_PYTHON) -m tilerank doctor
	$(GPU_PYTHON) benchmarks/gpu.py float32 search factors --rounds 2
	$(GPU_PYTHON) benchmarks/models_gpu.py

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# ROUNDS=1 is quicker. MODEL_DATA=DIR adds the networks; benchmarks/models.py says what DIR holds.
bench: $(VENV)/.has-bench $(if $(MODEL_DATA),$(VENV)/.has-models)
	$(BIN)/python benchmarks/targets.py $(if $(ROUNDS),--rounds $(ROUNDS)) \
		$(if $(MODEL_DATA),--model-data $(MODEL_DATA))

clean:
	rm -rf $(VENV) .venv-lowest .azurite dist site .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tilerank needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-package: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

# Unpacked where nothing imports it, for the tests that run it over host memory.
$(VENV)/real-cupy: | $(BIN)/pip
	$(BIN)/pip install --quiet --no-deps --no-compile --target $@ $(CUPY) cuda-pathfinder \
		|| echo "There is no CuPy for this system, so the tests of the GPU path are skipped."

$(AZURITE):
	$(call provide,npm,npm)
	npm install --prefix .azurite --no-package-lock --no-audit --no-fund --ignore-scripts \
		--loglevel error 'azurite@~3.35'

# Each "name>=version" of pyproject.toml becomes the constraint name==version.
.venv-lowest/.has-lowest: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	sed -n '/^dependencies/,/^dev/p' $< | grep -oE '"[^"]+>=[0-9.]+"' \
		| sed -E 's/"|\[.*\]//g; s/>=/==/' > $(@D)/lowest.txt
	$(@D)/bin/pip install --quiet uv
	$(@D)/bin/uv pip install --quiet --python $(@D) --constraint $(@D)/lowest.txt \
		--editable '.[s3,azure]' pytest hypothesis 'moto[s3]' flask flask-cors
	@touch $@

$(VENV)/.has-cupy: $(VENV)/.has-dev
	$(BIN)/pip install --quiet '$(CUPY)[ctk]'
	@touch $@

$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	@touch $@
