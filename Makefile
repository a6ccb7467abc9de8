# Every target builds the environment that it needs in .venv, from a bare Python 3.11.
PYTHON ?= $(shell command -v python3.11 || echo python3)
BIN := .venv/bin
INSTALL := PYTHONWARNINGS=ignore $(BIN)/python -m pip install --quiet --disable-pip-version-check \
	--no-compile -c constraints.txt
# mypy and import-linter can follow only a strict editable install: a link for each source file.
EDITABLE := --config-settings editable_mode=strict --editable
PYTEST := $(BIN)/pytest --quiet --numprocesses 4 --dist loadgroup
QUICK := not slow and not interop and not spark
# These pass data through pandas, pyarrow and deltalake, and draw a report, in half a minute.
SPARK_CHECK := $(addprefix tests/pipeline/,test_lake.py test_old_lakes.py test_report.py)
LOWEST := .venv/lowest
# These mostly test protocol logic, which uses no event loop and no dependency.
SIMULATED := $(addprefix --ignore=tests/,broadcast membership replication sim episub/test_simulated.py)
SOURCES := $(shell find ebt storage netproto cli pipeline -type f -not -name '*.pyc' | sort)

# Without cached bytecode, each of the many commands that the tests run compiles the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test quick lowest lint install dev clean FORCE

demo: install
	@$(BIN)/ebt-node demo $(ARGS)

test: lint
	$(if $(CI),.ci/system-packages)
	$(PYTEST) $(ARGS)
	$(if $(ARGS),,$(MAKE) --no-print-directory lowest)

quick: dev
	$(PYTEST) -m '$(QUICK)' $(ARGS)

# These come first on the path, so they hide the pinned versions from tests and commands alike.
lowest: dev $(LOWEST)/installed
	PYTHONPATH=$(abspath $(LOWEST)) $(PYTEST) -m '$(QUICK)' --lowest-bounds --loop uvloop \
		$(SIMULATED) $(ARGS)
	$(if $(ARGS),,PYTHONPATH=$(abspath $(LOWEST)) $(BIN)/pytest --quiet $(SPARK_CHECK))

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p ebt_node
	$(BIN)/lint-imports

install: .venv/installed
dev: .venv/installed-dev

clean:
	rm -rf .venv build *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Changes only when a source file is added or removed, which is when the links must be made again.
.venv/sources: FORCE | $(BIN)/python
	@echo $(SOURCES) | cmp -s - $@ || echo $(SOURCES) > $@

.venv/installed: pyproject.toml constraints.txt .venv/sources
	$(INSTALL) $(EDITABLE) .
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt .venv/sources
	$(INSTALL) $(EDITABLE) '.[dev,pipeline]'
	@touch $@ .venv/installed

# PySpark is left out for its size: the pinned version is its lower bound, which a test checks.
$(LOWEST)/installed: pyproject.toml | dev
	rm -rf $(LOWEST)
	$(BIN)/uv pip compile --quiet --python $(BIN)/python --resolution lowest-direct \
		--extra pipeline --no-emit-package pyspark --output-file $(LOWEST)/bounds.txt pyproject.toml
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --target $(LOWEST) \
		--requirements $(LOWEST)/bounds.txt
	@touch $@
