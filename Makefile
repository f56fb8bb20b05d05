# Needs only make and a python3. uv goes into .tools, and puts the Python of .python-version and the locked
# dependencies into .venv.
PYTHON ?= python3
PYTHON_VERSION := $(shell cat .python-version)
UV := .tools/bin/uv
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo setup test lint format bench install-check lock

demo: $(READY)
	$(BIN)/unbraid explain examples/checkout.log --report checkout.html

setup: $(READY)

test: lint
	$(BIN)/pytest -q -n auto --maxprocesses 4
	$(BIN)/pytest -q --import-mode=prepend --doctest-modules src

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: $(READY)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# Every topic in benchmarks/, or some: make bench ONLY=split. ONLY=speed keeps to their timings, as does ONLY="speed fit".
# The source is timed as bytecode, which an install has, even where Python is told to write none.
bench: $(READY)
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m benchmarks $(ONLY)

# Install from a wheel and from the last commit's git URL, outside the checkout, and split a log with each.
install-check: $(UV)
	sh tests/install-check.sh $(UV)

# After a change to the dependencies in pyproject.toml. UPGRADE=--upgrade moves to the newest releases.
lock: $(UV)
	$(UV) pip compile --quiet --universal --python-version $(PYTHON_VERSION) --all-extras --group dev $(UPGRADE) \
		--custom-compile-command "make lock" pyproject.toml -o requirements.lock

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/python -m pip install --quiet "uv>=0.14"

$(READY): pyproject.toml requirements.lock .python-version | $(UV)
	$(UV) venv --quiet --clear --python $(PYTHON_VERSION) .venv
	$(UV) pip install --quiet --python .venv --compile-bytecode -r requirements.lock -e .
	$(BIN)/python -m compileall -q src
	touch $@
