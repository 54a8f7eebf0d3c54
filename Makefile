# Each target sets up .venv by itself. `make test PYTHON=/path/to/python` uses an existing environment and installs nothing.
VENV := .venv
PYTHON ?= $(VENV)/bin/python
READY := $(if $(filter $(VENV)/bin/python,$(PYTHON)),$(VENV)/installed)
export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))

.PHONY: demo test test-gpu test-ampere lint bench

demo: $(READY)
	$(PYTHON) examples/train_lm.py $(ARGS)

# The longest tests are neighbours, and without stealing one worker would be left to run them all.
test: $(READY)
	$(PYTHON) -m pytest -q -n auto --dist worksteal $(ARGS)

# Each worker holds a CUDA context and its share of the tests' tensors, so there are no more than a card has room for.
test-gpu: $(READY)
	$(PYTHON) -m pytest -q -n auto --maxprocesses 16 --dist worksteal -m gpu $(ARGS)

# On a Hopper card, which stands in for an A100 and then for a GeForce.
test-ampere: $(READY)
	PLIANT_STAND_IN=sm_80 $(MAKE) test-gpu
	PLIANT_STAND_IN=sm_86 $(MAKE) test-gpu

lint: $(READY)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c 'from importlinter.cli import lint_imports_command; lint_imports_command()' --no-cache --no-logo

bench: $(READY)
	$(PYTHON) benchmarks/gpu.py $(ARGS)

$(VENV)/installed: pyproject.toml
	python3 -m venv $(VENV)
	$(VENV)/bin/python -m pip install -q -e ".[dev]"
	touch $@
