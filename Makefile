# Each target sets up .venv by itself. `make test PYTHON=/path/to/python` uses an existing environment and installs nothing.
VENV := .venv
PYTHON ?= $(VENV)/bin/python
READY := $(if $(filter $(VENV)/bin/python,$(PYTHON)),$(VENV)/installed)
export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))

.PHONY: demo test lint bench

demo: $(READY)
	$(PYTHON) examples/train_lm.py $(ARGS)

test: $(READY)
	$(PYTHON) -m pytest -q -n auto $(ARGS)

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
