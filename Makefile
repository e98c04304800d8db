PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/clip-disco finetune recipes/quickstart.yaml output_dir=runs/demo overwrite=true
	$(BIN)/clip-disco attack runs/demo attacks=[evolution-linf,transfer] epsilons=[0.05] queries=200 images=8

test: install
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
