# A version, or the path of an interpreter. uv finds that version on this host, or downloads it.
PYTHON ?= $(shell cat .python-version)
BIN := .venv/bin
UV := .venv-uv/bin/uv

.PHONY: demo test test-slow bench lint setup java lock reference

demo: setup
	$(BIN)/bedwatch demo

test: setup
	OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup

test-slow: setup
	$(BIN)/bedwatch setup --s3
	$(BIN)/pytest -m slow

bench: setup .venv-bench/.ready
	$(BIN)/python tests/benchmarks/bench.py $(BENCH)

.venv-bench/.ready: tests/benchmarks/requirements.txt | .venv/.ready
	$(UV) venv --quiet --clear --python $(BIN)/python .venv-bench
	$(UV) pip install --quiet --python .venv-bench/bin/python --requirement $<
	touch $@

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy --num-workers 2

setup: java .venv/.ready

java:
	@scripts/ensure-java

# Any python3 can install uv. It runs outside the checkout, where .python-version would redirect pyenv's.
$(UV):
	cd / && python3 -m venv "$(CURDIR)/.venv-uv"
	.venv-uv/bin/pip install --quiet $(shell grep '^uv==' requirements.txt)

.venv/.python: .python-version | $(UV)
	$(UV) venv --quiet --clear --python "$(PYTHON)" .venv
	touch $@

.venv/.ready: .venv/.python requirements.txt pyproject.toml $(wildcard conf/spark/*) | java $(UV)
	$(UV) pip install --quiet --python $(BIN)/python --compile-bytecode --requirement requirements.txt --editable .
	$(BIN)/bedwatch setup
	touch $@

reference: setup
	$(BIN)/python scripts/table-reference > docs/reference.md

# LOCK=--upgrade takes the latest release of every library.
lock: | $(UV)
	$(UV) pip compile --quiet pyproject.toml --extra dev --universal --python-version 3.14 $(LOCK) \
		--no-header --no-annotate --output-file requirements.txt
	$(UV) pip compile --quiet pyproject.toml --constraint requirements.txt --universal --python-version 3.14 --upgrade \
		--no-header --no-annotate --no-emit-package pyspark --no-emit-package py4j --no-emit-package delta-spark \
		--output-file requirements-train.txt
