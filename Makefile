# Each target sets up what it needs, in .venv. PYTHON=python3.15 chooses another Python.
PYTHON ?= python3
VENV ?= .venv

.PHONY: install demo test lint gpu-check
install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --editable '.[test,lint]'
	touch $@

demo: install
	$(VENV)/bin/fsdet demo

# The tests' models are too small to keep two threads busy. The longest file sorts early.
test: install
	OMP_NUM_THREADS=1 $(VENV)/bin/python -m pytest -n logical --maxprocesses 4 --dist loadfile --no-loadscope-reorder

lint: install
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	for plugin in examples/*/plugin.py; do $(VENV)/bin/mypy $$plugin || exit; done
	$(VENV)/bin/lint-imports --no-cache
	$(VENV)/bin/hadolint Dockerfile

# Offline, so it installs nothing: it uses .venv if that is set up, and otherwise PYTHON.
gpu-check:
	$(if $(wildcard $(VENV)/.installed),$(VENV)/bin/python,$(PYTHON)) benchmarks/gpu_check.py $(ARGS)
