# Each target makes the virtual environment that it needs.
PYTHON ?= $(shell for python in python3.11 python3; do $$python -c '' 2>/dev/null && echo $$python && break; done)
IS_3_11 := $(shell $(PYTHON) -c 'import sys; print(sys.version_info[:2] == (3, 11))')
# uv compiles nothing when it installs, so without this every process would compile TensorFlow and Beam anew.
unexport PYTHONDONTWRITEBYTECODE

PYTEST := .venv/bin/pytest -q -n 2 --dist worksteal $(addprefix --ignore=tests/,estimators tpu benchmarks)

.PHONY: demo test quick lint test-quick test-current test-estimators test-tpu test-benchmarks docs benchmark

demo: .venv/demo.installed
	.venv/bin/datapipe demo

# The parts run at once, so that no core idles while a test waits or the last one ends.
test: .venv/dev.installed
	$(MAKE) -j3 test-current test-estimators lint

quick: .venv/dev.installed
	$(MAKE) -j2 test-quick lint

# Only to collect the tests of training, each worker would import TensorFlow.
test-quick: .venv/dev.installed
	$(PYTEST) -m "not slow" --ignore=tests/training

lint: .venv/dev.installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

test-current: .venv/dev.installed
	$(PYTEST) --durations=20

ifeq ($(IS_3_11),True)
test-estimators: .venv-tf215/estimators.installed
	.venv-tf215/bin/pytest -q tests/estimators
else
test-estimators:
	@echo "Skipping the estimator tests: TensorFlow 2.15 needs Python 3.11 (make PYTHON=/path/to/python3.11)."
	@test -z "$$CI" || { echo "They may not be skipped in CI."; exit 1; }
endif

test-tpu: .venv/dev.installed
	.venv/bin/pytest -q -n 2 --dist worksteal --durations=5 tests/tpu

test-benchmarks: .venv-benchmarks/benchmarks.installed
	.venv-benchmarks/bin/pytest -q -n 2 --dist worksteal --durations=5 tests/benchmarks

docs: .venv/dev.installed
	.venv/bin/python -m tools.api_reference

benchmark: test-benchmarks
	.venv-benchmarks/bin/python -m benchmarks $(ARGS)

# uv installs in seconds what takes pip minutes; pip steps in where only its settings reach an index.
define install
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q -U pip uv
	$(if $(filter dev benchmarks,$*),$(@D)/bin/python -m pip install -q --no-deps --no-compile -r requirements/torch.txt)
	$(@D)/bin/uv pip install -q --python $(@D)/bin/python -r $< || $(@D)/bin/python -m pip install -q -r $<
	touch $@
endef

.venv/%.installed: requirements/%.txt pyproject.toml
	$(install)

.venv-tf215/%.installed: requirements/%.txt pyproject.toml
	$(install)

.venv-benchmarks/%.installed: requirements/%.txt pyproject.toml
	$(install)
