# The version in .python-version if it is installed, since only that one has h5py.
PYTHON ?= $(shell for name in python$$(cat .python-version) python3; do $$name -c '' 2>/dev/null && break; done; echo $$name)
BIN := .venv/bin
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: demo test test-slow test-docs test-install docs lint bench

demo: .venv/.installed
	$(BIN)/unsmear demo

test: .venv/.dev
	$(BIN)/pytest -q -n auto

test-slow: .venv/.dev
	$(BIN)/pytest -q -n auto -m slow

test-docs: .venv/.dev
	$(BIN)/pytest -q -n auto -m slow tests/integration/test_docs.py

# A wheel and the last commit, each installed outside the checkout on each supported Python.
test-install: .venv/.dev
	$(BIN)/pytest -q -n auto -m install tests/integration/test_install.py

docs: .venv/.installed
	$(BIN)/python docs/api.py > docs/api.md

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv-bench/.installed
	for script in speed overheads interfaces accuracy floors classic adaptive random_links calibration synchronisation scaling report limits flowgraph sionna_link; do \
		.venv-bench/bin/python benchmarks/$$script.py || exit; \
	done
	NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES= .venv-bench/bin/python benchmarks/speed.py

# The peers. Debian's need root, and are left alone if they are there.
.venv-bench/.installed: pyproject.toml
	dpkg -s gcc libliquid-dev gnuradio >/dev/null 2>&1 || { \
		$(SUDO) apt-get update && $(SUDO) apt-get install --yes --no-install-recommends gcc libliquid-dev gnuradio; }
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install -q -e '.[dask]' komm psutil opticommpy torch sionna-no-rt
	touch $@

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e .
	touch $@

.venv/.dev: .venv/.installed
	$(BIN)/pip install -q -e '.[dev]'
	touch $@
