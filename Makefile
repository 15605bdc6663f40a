# Every target sets up what it needs: .venv for Python, and .cache for tools and model files.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist loadfile
KERNEL_TESTS := $(PYTEST) tests/kernels
MESA_26 := VK_ICD_FILENAMES=$(CURDIR)/.cache/mesa26/share/vulkan/icd.d/lvp_icd.$(shell uname -m).json
BENCHMARKS ?= ffn smollm2 llama_8b sequences startup recorder training quantize

.PHONY: demo test test-portability test-mesa26 test-install lint bench bench-mesa26 driver llama.cpp

demo: .venv/.base driver
	$(BIN)/gpuffn run HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?"

test: .venv/.test driver llama.cpp
	$(PYTEST)

# The kernel tests on Mesa's software adapters. `make test` has lavapipe's usual subgroup size, 8.
# Mesa's shader cache does not tell the sizes apart, so each has its own.
test-portability: .venv/.test driver
	@sh scripts/drivers.sh opengl
	LP_NATIVE_VECTOR_WIDTH=128 MESA_SHADER_CACHE_DIR=$(CURDIR)/.cache/shaders-4 $(KERNEL_TESTS) --subgroup-size 4
	LP_NATIVE_VECTOR_WIDTH=512 MESA_SHADER_CACHE_DIR=$(CURDIR)/.cache/shaders-16 $(KERNEL_TESTS) --subgroup-size 16
	GPUFFN_ADAPTER=opengl $(KERNEL_TESTS) tests/runtime
	$(KERNEL_TESTS) --floor

test-mesa26: .venv/.test .cache/mesa26
	$(MESA_26) $(KERNEL_TESTS) tests/runtime

test-install: .venv/.test driver
	@sh scripts/drivers.sh opengl
	$(BIN)/python -m pytest -q -m install tests/test_install.py

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

bench: .venv/.bench driver llama.cpp
	@for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || exit; done

bench-mesa26: .cache/mesa26
	$(MESA_26) $(MAKE) bench

.venv/.base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.test: .venv/.base
	$(BIN)/python -m pip install --quiet --editable '.[test]'
	touch $@

.venv/.bench: .venv/.test
	$(BIN)/python -m pip install --quiet --editable '.[bench]'
	touch $@

driver:
	@sh scripts/drivers.sh vulkan

# An oracle for some tests, which are skipped without it.
llama.cpp:
	@if [ -z "$$LLAMA_CPP" ] && [ ! -x .cache/llama.cpp/bin/llama-quantize ] && command -v micromamba >/dev/null; then \
		micromamba create --yes --quiet --prefix "$(CURDIR)/.cache/llama.cpp" --channel conda-forge 'llama.cpp=9222=cpu*'; \
	fi

.cache/mesa26:
	micromamba create --yes --quiet --prefix "$(CURDIR)/$@" --channel conda-forge 'mesa-lavapipe=26'
