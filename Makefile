# Every target builds the environment that it needs in .venv, from a bare Python 3.11.
PYTHON ?= $(shell command -v python3.11 || echo python3)
BIN := .venv/bin
INSTALL := PYTHONWARNINGS=ignore $(BIN)/python -m pip install --quiet --disable-pip-version-check \
	--no-compile -c constraints.txt
# For the large environment of the tests, which takes pip twice as long.
UV_INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
# mypy and import-linter can follow only a strict editable install: a link for each source file.
EDITABLE := --config-settings editable_mode=strict --editable
# PySpark has no wheel, and compressing its jars again would take most of the time of the install.
UNZIPPED := --config-settings-package pyspark:--build-option=--compression=stored
PYTEST := $(BIN)/pytest --quiet --numprocesses 4 --dist loadgroup
PEERS := $(patsubst tests/peers/%/package-lock.json,peer-%,$(wildcard tests/peers/*/package-lock.json))
QUICK := not slow and not interop and not spark
# Under any other name, Hypothesis takes these packages for ours, and parses them all.
LOWEST := .venv/lowest/site-packages
SPARKS := 3.5 4.0 connect
# These test our own rules, through the same use of the loop and the dependencies as the rest.
RULES := $(addprefix --ignore=tests/,broadcast fuzz members membership receipts replication safety \
	sim test_plumtree.py netproto/libp2p/test_protobuf.py \
	$(patsubst %,episub/test_%.py,many_topics simulated topics tree) \
	$(patsubst %,guarantees/test_%.py,blobs gaps holds whole_backups) \
	$(patsubst %,logs/test_%.py,restored_author sharing stream_holds trimming trimming_everywhere) \
	$(patsubst %,node/test_%.py,growth named_logs) \
	$(patsubst %,pub/test_%.py,attachments attachments_and_trims))
SOURCES := $(shell find ebt storage netproto cli pipeline -type f -not -name '*.pyc' | sort)

# Without cached bytecode, each of the many commands that the tests run compiles the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test prepared packages compiled quick lowest spark lint install dev clean FORCE

demo: install
	@$(BIN)/ebt-node demo $(ARGS)

# Each of the first steps uses one core, so they run side by side.
test:
	$(MAKE) --no-print-directory --jobs prepared $(if $(CI),packages) $(if $(ARGS),,$(PEERS))
	$(PYTEST) $(ARGS)
	$(if $(ARGS),,$(MAKE) --no-print-directory lowest)

# In a make of its own, or a step that is ready may wait until some peer's install ends.
prepared:
	$(MAKE) --no-print-directory lint $(if $(ARGS),,$(LOWEST)/installed compiled)

packages:
	.ci/system-packages

# Or each worker would compile the same modules at the same time. The real run reports any error.
compiled: dev
	@$(BIN)/pytest --collect-only > /dev/null || true

# Only a head start. A test that needs the peer tries again, and says what is wrong.
peer-%: $(if $(CI),packages)
	@tests/peers/install $* 2> /dev/null || true

quick: dev
	$(PYTEST) -m '$(QUICK)' $(ARGS)

# These come first on the path, so they hide the pinned versions from tests and commands alike.
# The pass is short, so a fourth worker would cost more to start than it saves.
lowest: dev $(LOWEST)/installed
	PYTHONPATH=$(abspath $(LOWEST)) $(PYTEST) -m 'lowest or $(QUICK)' --lowest-bounds \
		--numprocesses 3 --loop uvloop $(RULES) $(ARGS)

# The pipeline's tests, on each of SPARKS in turn.
spark: $(addprefix spark-,$(SPARKS))

spark-connect: dev
	$(BIN)/pytest --quiet -m spark --spark connect $(ARGS)

spark-%: dev
	test -d .venv/$@ || $(UV_INSTALL) --target .venv/$@ --compile-bytecode 'pyspark==$*.*'
	PYTHONPATH=$(abspath .venv/$@) $(BIN)/pytest --quiet -m spark $(ARGS)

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
	$(INSTALL) uv
	$(UV_INSTALL) -c constraints.txt --reinstall-package ebt-node $(UNZIPPED) \
		$(EDITABLE) '.[dev,connect]'
	@touch $@ .venv/installed

# PySpark is left out for its size. `make spark` tries its older versions.
$(LOWEST)/installed: pyproject.toml | dev
	rm -rf $(LOWEST)
	$(BIN)/uv pip compile --quiet --python $(BIN)/python --resolution lowest-direct \
		--extra pipeline --no-emit-package pyspark --output-file $(LOWEST)/bounds.txt pyproject.toml
	$(UV_INSTALL) --no-deps --target $(LOWEST) --requirements $(LOWEST)/bounds.txt
	@touch $@
