# `make run` needs only a Python, and the tests a C++ compiler too: they build their own virtual environments.

PROMPT ?= Once upon a time, in a village by the sea,
ARGS ?=
# The tests to run, as a pytest marker expression.
MARKS ?= not exhaustive
# For `make run` on an NVIDIA GPU: cuda13 or cuda12.
EXTRA ?=
# The current environment, where a GPU machine has its own JAX, torch and flash-attn.
PYTHON ?= $(shell command -v python || command -v python3)

RUN := .venv
DEV := .venv-dev
NATIVE := jax_kv/backends/cpu/native
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard $(NATIVE)/*)
export PROMPT

.PHONY: run quick test lint bench gpu-check

run: $(RUN)/installed$(EXTRA)
	@$(RUN)/bin/jax-kv generate "$$PROMPT" $(ARGS)

quick test: $(DEV)/installed
	@if $(DEV)/bin/python -c 'import sys; sys.exit(sys.version_info < (3, 12))'; then \
		scripts/run-tests $(DEV) -m "$(MARKS)" $(TESTS) $(ARGS); \
	else \
		scripts/run-tests $(DEV) -m "($(MARKS)) and not kernel" $(TESTS) $(ARGS); status=$$?; \
		echo "The GPU kernel's tests were LEFT OUT: they need Python 3.12 or newer. Install one and remove $(DEV)."; \
		[ -z "$(REQUIRE_KERNEL)" ] && exit $$status; \
	fi

quick: TESTS := @tests/quick.txt

lint: $(DEV)/installed
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy
	$(DEV)/bin/clang-format --dry-run --Werror $(NATIVE)/*
	scripts/tidy $(DEV)

ifeq ($(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),)
bench: $(DEV)/installed
	JAX_PLATFORMS=cpu $(DEV)/bin/python -m benchmarks $(ARGS)
else
bench:
	$(PYTHON) -m benchmarks $(ARGS)
endif

gpu-check:
	$(PYTHON) -m parity_tests.gpu_check $(ARGS)

$(RUN)/installed$(EXTRA): $(BUILD_INPUTS)
	@python=$$(scripts/find-python) && echo "Installing into $(RUN) with $$python" && \
		{ [ -x $(RUN)/bin/pip ] || "$$python" -m venv $(RUN); }
	$(RUN)/bin/python -m pip install --quiet --editable ".$(if $(EXTRA),[$(EXTRA)])"
	@touch $@

$(DEV)/installed: $(BUILD_INPUTS)
	scripts/make-env $(DEV) dev
	@touch $@

# CI's other environments: the oldest Python, and the oldest JAX that runs the GPU kernels.
.venv-py311/installed: $(BUILD_INPUTS)
	scripts/make-env $(@D) xla 3.11
	@touch $@

.venv-jax011/installed: $(BUILD_INPUTS)
	scripts/make-env $(@D) oldest-kernel 3.12
	@touch $@
