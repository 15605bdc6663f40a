# Every target sets up what it needs: .venv for Python, and .cache for tools and model files.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist loadfile
KERNEL_TESTS := $(PYTEST) tests/kernels
# Of the kernel tests, only those of the matrix product depend on the size of a subgroup.
SUBGROUP_TESTS := $(PYTEST) $(addprefix tests/kernels/test_,gpu_matmul.py linear.py ffn.py backward.py)
# With PARTS=3, as in CI, each further adapter runs a third of the cases of a test that has many. `make test` always runs them all.
part = $(if $(PARTS),--part $(1)/$(PARTS))
# --confcutdir keeps tests/conftest.py out, which turns on checks in the shaders that users do not get.
DRIVER_TESTS := -m pytest -q -m drivers --confcutdir tests/drivers tests/drivers
MESA_26 := VK_ICD_FILENAMES=$(CURDIR)/.cache/mesa26/share/vulkan/icd.d/lvp_icd.$(shell uname -m).json
DAWN_MODEL_TESTS := architectures.py repeatable.py interrupts.py dropped_work.py verify.py host_memory.py
BENCHMARKS ?= ffn smollm2 experts embeddings llama_8b sequences loras drafts startup recorder ops tensors torch_models training finetune quantize accuracy scaling

.PHONY: demo test test-large test-portability test-mesa26 test-install test-drivers test-windows lint bench bench-mesa26 bench-host driver llama.cpp

demo: .venv/.base driver
	$(BIN)/gpuffn run HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?"

test: .venv/.test driver llama.cpp
	$(PYTEST)

# Models of over 1 GB, and slow tests. With PARTS, as in CI, it leaves out the few that take minutes each.
test-large: .venv/.test driver llama.cpp
	$(PYTEST) -m 'large $(if $(PARTS),and not slowest)' --durations 8

# The kernel tests on Mesa's software adapters. `make test` has lavapipe's usual subgroup size, 8.
# Mesa's shader cache does not tell the sizes apart, so each has its own.
test-portability: .venv/.test driver
	@sh scripts/drivers.sh opengl
	LP_NATIVE_VECTOR_WIDTH=128 MESA_SHADER_CACHE_DIR=$(CURDIR)/.cache/shaders-4 $(SUBGROUP_TESTS) --subgroup-size 4 $(call part,1)
	LP_NATIVE_VECTOR_WIDTH=512 MESA_SHADER_CACHE_DIR=$(CURDIR)/.cache/shaders-16 $(SUBGROUP_TESTS) --subgroup-size 16 $(call part,2)
	GPUFFN_ADAPTER=opengl $(KERNEL_TESTS) --floor $(call part,3)
	GPUFFN_ADAPTER=opengl $(PYTEST) tests/runtime $(call part,3)

# Mesa 26's software adapter has matrix units, so it is opened through Dawn.
test-mesa26: .venv/.test .cache/mesa26 llama.cpp
	$(MESA_26) $(KERNEL_TESTS) --webgpu dawn tests/runtime $(addprefix tests/llm/test_,$(DAWN_MODEL_TESTS)) $(call part,2)

test-install: .venv/.test driver .cache/mesa26
	@sh scripts/drivers.sh opengl
	$(BIN)/python -m pytest -q -m install tests/test_install.py

# AMD's and Intel's compilers, with no GPU. See docs/drivers.md.
test-drivers: .venv/.test llama.cpp
	scripts/mock-gpu navi21 $(BIN)/python $(DRIVER_TESTS)
	scripts/mock-gpu navi31 $(BIN)/python $(DRIVER_TESTS)
	scripts/mock-gpu tgl $(BIN)/python $(DRIVER_TESTS)

# Windows's Python under Wine: values through Vulkan, and Microsoft's compiler through Direct3D 12.
test-windows: .venv/.test llama.cpp
	$(BIN)/python -m tests.support.saved_models
	GPUFFN_ADAPTER=vulkan scripts/windows-python -m pytest -q --no-tint tests/runtime
	GPUFFN_ADAPTER=vulkan scripts/windows-python -m pytest -q -m windows --durations 8 --confcutdir tests/windows tests/windows

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports --no-cache

bench: .venv/.bench driver llama.cpp
	@for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || exit; done

bench-mesa26: .cache/mesa26
	$(MESA_26) $(MAKE) bench

bench-host: .venv/.test llama.cpp
	scripts/mock-gpu navi21 $(BIN)/python -m benchmarks.host
	scripts/mock-gpu navi31 $(BIN)/python -m benchmarks.host
	scripts/mock-gpu navi21 $(BIN)/python -m benchmarks.ops
	scripts/mock-gpu navi21 $(BIN)/python -m benchmarks.torch_models
	scripts/mock-gpu navi21 $(BIN)/python -m benchmarks.serving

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
