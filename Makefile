PYTHON ?= python3
VENV ?= .venv
# Optional packages to install too, such as EXTRAS=cudnn,flash on a machine with a GPU.
EXTRAS ?=

BIN := $(VENV)/bin
comma := ,
READY := $(VENV)/.ready-$(subst $(comma),-,$(EXTRAS))
PYTEST := -m pytest -q -n auto --maxprocesses 16 --dist worksteal
QUICK := not (slow or download or gpu)

.PHONY: demo test test-all test-gpu test-newest test-oldest test-versions lint docs site

demo: $(READY)
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/python $(PYTEST) -m '$(QUICK)'

test-all: test
	$(BIN)/python $(PYTEST) -m 'not ($(QUICK))'

test-gpu: $(READY)
	$(BIN)/python -c 'import torch; assert torch.cuda.is_available(), "this tier needs a GPU"'
	$(BIN)/python $(PYTEST) -m 'gpu and short'

# Nothing is pinned, so the resolver is asked which torch a user should get.
test-newest: $(READY)
	$(MAKE) test-versions NAME=newest \
	    EXPECT="$$(echo torch | $(BIN)/uv pip compile -q --no-deps --no-header --no-annotate -)"

# The interpreter of Triton 3.6 fails with NumPy 2.4.
test-oldest:
	$(MAKE) test-versions NAME=oldest EXPECT=torch==2.11.0 \
	    PINS="torch==2.11.0 transformers==5.17.0 diffusers==0.37.0 'numpy<2.4'"

# A wheel in a new environment, as a user has it. For another torch, pass PINS="torch==2.14.1".
NAME ?= other
EXPECT ?= $(filter torch==%,$(PINS))
OTHER := $(abspath $(VENV))-$(NAME)
test-versions: $(READY)
	$(BIN)/uv venv -q --clear --seed --python $(BIN)/python $(OTHER)
	$(BIN)/uv build -q --out-dir $(OTHER)/dist
	$(BIN)/uv pip install -q --python $(OTHER) $(OTHER)/dist/*.whl $(PINS)
	cd $(OTHER) && bin/python $(CURDIR)/tests/support/installed.py $(EXPECT)
	$(BIN)/uv pip install -q --python $(OTHER) -r pyproject.toml --extra dev $(EXPECT) $(PINS)
	$(OTHER)/bin/python $(PYTEST) -m '($(QUICK)) or offline'

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/python -m attn_dispatch.selection.tables > docs/matrix.md

site: $(READY)
	$(BIN)/mkdocs build

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev$(if $(EXTRAS),$(comma)$(EXTRAS))]'
	touch $@
