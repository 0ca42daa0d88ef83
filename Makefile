# Each command makes its own virtual environment. To choose the interpreter: make test PYTHON=python3.12
PYTHON ?= python3
# The newest JAX needs Python 3.12.
RECENT_PYTHON ?= $(shell .ci/recent-python)

# An environment is named after its interpreter, so that changing PYTHON never reuses another version's packages.
TAG := $(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
DEMO_ENV := .venv-demo-$(TAG)
TEST_ENV := .venv-test-$(TAG)
PIP := -m pip --disable-pip-version-check --quiet
# It fills a test environment ten times as fast as pip.
UV := .venv-uv/bin/uv --quiet
PYTEST := -m pytest -n 2 --dist worksteal $(PYTEST_ARGS)
# PYTEST_ARGS may choose tests of only one of the two runs.
OR_NONE_CHOSEN := $(if $(PYTEST_ARGS),|| [ $$? = 5 ])
VERSION_TESTS ?= tests/tracing tests/checkpoints tests/sweeps/test_sweep.py tests/test_readme.py \
	-k 'not jacobian and not observe and not no_gain and not grammar and not margins_and_bound and not inexact and not diverged'

# Packages are installed uncompiled, which is faster, so each process would compile JAX's sources again without this.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs device test-colab test-newest test-h100 test-wheel clean

demo: $(DEMO_ENV)/installed
	$(DEMO_ENV)/bin/python -m jaxbounds demo

test: $(TEST_ENV)/installed
	$(TEST_ENV)/bin/python $(PYTEST) -m 'not never_low' $(OR_NONE_CHOSEN)
	JAXBOUNDS_TEST_OPTIMIZED=1 $(TEST_ENV)/bin/python $(PYTEST) -m never_low $(OR_NONE_CHOSEN)

lint: $(TEST_ENV)/installed
	$(TEST_ENV)/bin/python -m ruff check .
	$(TEST_ENV)/bin/python -m ruff format --check .
	$(TEST_ENV)/bin/python -m mypy
	$(TEST_ENV)/bin/lint-imports --no-cache

docs: $(TEST_ENV)/installed
	$(TEST_ENV)/bin/python -m mkdocs build --strict --quiet

# In your own environment, which has the JAX for your device. It needs no network.
device:
	$(PYTHON) benchmarks/device.py

test-colab test-newest: test-%: .venv-%/installed
	.venv-$*/bin/python $(PYTEST) $(VERSION_TESTS)

# XLA's compiler for NVIDIA's GPUs needs no device, but only exists for Linux.
test-h100: .venv-h100/installed
	JAX_PLATFORMS=cpu JAXBOUNDS_TEST_OPTIMIZED=1 .venv-h100/bin/python $(PYTEST) tests/accelerators/test_h100.py

# The wheel goes into a folder of its own, and takes its dependencies from the environment with Colab's versions.
test-wheel: .venv-colab/installed
	folder=$$(mktemp -d) && trap 'rm -rf "$$folder"' EXIT && python="$(CURDIR)/.venv-colab/bin/python" && \
	$(UV) build --wheel --python "$$python" --out-dir "$$folder" . && cd "$$folder" && \
	"$(CURDIR)"/$(UV) pip install --python "$$python" --no-deps --target site jaxbounds-*.whl && export PYTHONPATH=site && \
	"$$python" -c 'import jaxbounds; assert "site" in jaxbounds.__path__[0]' && site/bin/jaxbounds demo

clean:
	rm -rf .venv-demo-* .venv-test-* .venv-colab .venv-newest .venv-h100 .venv-uv build dist site

CHECK_PYTHON = @$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "jaxbounds needs Python 3.11 or later: set PYTHON")'

$(DEMO_ENV)/installed: pyproject.toml
	$(CHECK_PYTHON)
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python $(PIP) install --no-compile --editable .
	touch $@

.venv-uv/installed:
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python $(PIP) install uv
	touch $@

$(TEST_ENV)/installed: pyproject.toml | .venv-uv/installed
	$(CHECK_PYTHON)
	$(PYTHON) -m venv --clear --without-pip $(@D)
	$(UV) pip install --python $(@D) --editable '.[test,docs]'
	touch $@

# Apart from the other tests, in which JAX would look for a GPU if it found this plugin.
.venv-h100/installed: pyproject.toml | .venv-uv/installed
	$(PYTHON) -m venv --clear --without-pip $(@D)
	$(UV) pip install --python $(@D) --editable '.[test]' 'jax[cuda13-local]' 'nvidia-cuda-nvcc>=13,<14'
	touch $@

# As constraints, Colab's versions make the install fail if jaxbounds would upgrade one of them.
.venv-colab/installed: PINS := --constraint tests/colab.txt
.venv-colab/installed .venv-newest/installed: pyproject.toml tests/colab.txt | .venv-uv/installed
	$(or $(RECENT_PYTHON),$(error found no Python 3.12 or later: set RECENT_PYTHON)) -m venv --clear --without-pip $(@D)
	$(UV) pip install --python $(@D) $(PINS) --editable '.[test]'
	touch $@
