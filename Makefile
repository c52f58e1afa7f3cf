PYTHON ?= python3
BIN := .venv/bin
# One more than the cores, because tests wait for git, kernels and the browser.
WORKERS ?= $(shell expr $$(getconf _NPROCESSORS_ONLN) + 1)

.PHONY: help demo lab test lint bench docs pins

help: ## List these tasks
	@awk -F ':.*## ' '/^[a-z]+:.*## / { printf "  make %-6s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

demo: .venv/.product ## Write the demo's report to reports/
	$(BIN)/fleet report --demo

lab: .venv/.product ## Open the notebooks on the demo
	$(BIN)/fleet lab --demo

test: .venv/.tools ## Run the tests
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n $(WORKERS) --dist worksteal $(ARGS)

lint: .venv/.tools ## Run ruff, mypy and the import layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.tools ## Time each speed target beside its baseline; ARGS="--marin PATH" or "--repo PATH --target NAME" uses a clone
	$(BIN)/python -m benchmarks $(ARGS)

docs: .venv/.product ## Generate the references for config, commands, Python and frames
	$(BIN)/python docs/generate_reference.py

pins: .venv/.tools ## Pin the dependencies in constraints.txt again; ARGS=--upgrade takes the newest
	$(BIN)/uv pip compile pyproject.toml --extra dev --universal --python-version 3.15 \
		--no-annotate --custom-compile-command "make pins" --quiet --output-file constraints.txt $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15))' || \
		{ echo "fleet needs Python 3.15 or later, but $(PYTHON) is $$($(PYTHON) -V). Set PYTHON=python3.15." >&2; exit 1; }
	$(PYTHON) -m venv .venv

.venv/.product: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/.tools: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch .venv/.product $@
