PYTHON ?= python3
VENV ?= .venv
# Optional packages to install too, such as EXTRAS=cudnn,flash on a machine with a GPU.
EXTRAS ?=

BIN := $(VENV)/bin
comma := ,
READY := $(VENV)/.ready-$(subst $(comma),-,$(EXTRAS))

.PHONY: demo test lint docs

demo: $(READY)
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/pytest -q -n auto --maxprocesses 16 --dist worksteal

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/python -m attn_dispatch.selection.tables > docs/matrix.md

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev$(if $(EXTRAS),$(comma)$(EXTRAS))]'
	touch $@
