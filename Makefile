# Every target sets up what it needs: .venv for Python, and .cache for tools and model files.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist loadfile

.PHONY: demo test test-install lint driver llama.cpp

demo: .venv/.base driver
	$(BIN)/gpuffn run HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?"

test: .venv/.test driver llama.cpp
	$(PYTEST)

test-install: .venv/.test driver
	$(BIN)/python -m pytest -q -m install tests/test_install.py

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

.venv/.base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.test: .venv/.base
	$(BIN)/python -m pip install --quiet --editable '.[test]'
	touch $@

driver:
	@sh scripts/vulkan-driver.sh

# An oracle for some tests, which are skipped without it.
llama.cpp:
	@if [ -z "$$LLAMA_CPP" ] && [ ! -x .cache/llama.cpp/bin/llama-quantize ] && command -v micromamba >/dev/null; then \
		micromamba create --yes --quiet --prefix "$(CURDIR)/.cache/llama.cpp" --channel conda-forge 'llama.cpp=9222=cpu*'; \
	fi
