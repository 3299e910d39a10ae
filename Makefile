PYTHON ?= python3
SGLANG := 1.0.1
OLDEST_SGLANG := 0.5.23
# The releases that those two pin. Tests run their Python wrappers, which need no GPU.
FLASHINFER := 0.7.7 0.7.2
OLDEST_TESTS ?= smoke
UV := .tools/bin/uv
BIN := .venv/bin
# Without an NVIDIA driver, SGLang's GPU-only wheels are left out.
EXCLUDES := $(if $(shell command -v nvidia-smi),,--excludes $(CURDIR)/requirements/gpu-only.txt)
INSTALL := $(CURDIR)/$(UV) pip install --compile-bytecode $(EXCLUDES) -r $(CURDIR)/requirements/dev.txt

.PHONY: setup peers demo lint test test-slow test-full test-oldest test-agents

setup: .venv/.installed

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet uv==0.13.15

.venv/.installed: pyproject.toml setup.py $(wildcard requirements/*.txt) | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .venv
	$(INSTALL) --python .venv sglang==$(SGLANG) -r requirements/extras.txt --editable .
	for version in $(FLASHINFER); do \
		$(UV) pip install --quiet --python .venv --no-deps --target .venv/flashinfer/$$version \
			flashinfer-python==$$version || exit; \
	done
	touch $@

# Programs that some slow tests run beside Coda. Those tests are skipped without them.
peers: .tools/peers/.installed

.tools/peers/.installed: requirements/peers.txt | setup
	$(UV) pip install --quiet --python .venv --no-deps --target $(@D) -r $<
	touch $@

demo: setup
	$(BIN)/python -m coda_sglang.lab.demo $(if $(TRACE),"$(TRACE)")

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test: setup
	$(BIN)/pytest -m "not slow and not thorough"

test-slow: setup
	$(BIN)/pytest -m "slow and not thorough"

test-full: setup peers
	$(BIN)/pytest

.tools/agents/.installed: requirements/agents.txt
	mkdir -p $(@D)
	npm install --prefix $(@D) --no-audit --no-fund --no-package-lock --no-update-notifier $$(cat $<)
	touch $@

.tools/litellm/.installed: requirements/litellm.txt | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $(@D)
	$(UV) pip install --quiet --python $(@D) -r $<
	touch $@

# It needs Node 22 or later, and libfaketime for the long wait.
test-agents: setup .tools/agents/.installed .tools/litellm/.installed
	$(BIN)/pytest tests/agents

# The built wheel, in a new environment that cannot see this checkout's source.
test-oldest: | $(UV)
	set -e; work=$$(mktemp -d); trap 'rm -rf "$$work"' EXIT; \
	$(UV) build --quiet --out-dir "$$work/dist"; \
	$(UV) venv --quiet --python $(PYTHON) "$$work/venv"; \
	cp -r tests examples pyproject.toml "$$work"; cd "$$work"; \
	$(INSTALL) --quiet --python venv sglang==$(OLDEST_SGLANG) dist/*.whl; \
	CODA_TEST_TOOLS=$(CURDIR)/.tools venv/bin/pytest -m "$(OLDEST_TESTS)"
