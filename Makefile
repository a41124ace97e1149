# Every target does its own set-up. All that the machine needs is Python and make.
BIN := .venv/bin
UV := $(shell uv --version >/dev/null 2>&1 && echo uv || echo .tools/bin/uv)
INSTALLED := .venv/.installed

.PHONY: install demo test test-slow lint bench gpu-check lock uv

install: $(INSTALLED)

demo: install
	$(BIN)/dfm demo

test: install
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow"

test-slow: install
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@# The environment is exactly the lock, so this fails if pyproject.toml asks for something that the lock lacks.
	$(UV) pip check --python $(BIN)/python
	$(UV) pip install --python $(BIN)/python --check --requirements pyproject.toml --group bridge --group dev

bench: install
	$(BIN)/python -m benchmarks.step

gpu-check: install
	$(BIN)/python -m benchmarks.gpu_check

# uv.lock records download addresses, so only the names and versions in it are committed.
lock: | uv
	$(UV) lock
	$(UV) export --quiet --no-hashes --no-header --no-annotate --no-emit-project --output-file requirements.lock

$(INSTALLED): requirements.lock pyproject.toml | uv
	$(UV) venv --allow-existing --python 3.12 .venv
	$(UV) pip sync --python $(BIN)/python requirements.lock
	$(UV) pip install --python $(BIN)/python --no-deps --editable .
	touch $@

uv:
	@$(UV) --version >/dev/null 2>&1 || python3 -m pip install --quiet --target .tools uv \
		|| { python3 -m venv .tools && .tools/bin/pip install --quiet uv; }
