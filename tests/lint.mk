# make lint: clang-format and clang-tidy on C, C++ and CUDA; ruff on all Python; mypy on Python that is not a test.
# Each file leaves a stamp, so only what changed is checked again. `make build/lint/PATH.tidy` checks one file.
LINT := $(BUILD)/lint
LINT_FOLDERS := $(wildcard proto kernels daemon client systemd tests docs)
lint_files = $(sort $(foreach pattern,$1,$(shell find $(LINT_FOLDERS) -type f -name '$(pattern)')))

LINT_HEADERS = $(call lint_files,*.h *.cuh *.hpp *.inc)
LINT_UNITS = $(call lint_files,*.c *.cpp *.cu)
LINT_PYTHON = $(sort $(call lint_files,*.py) $(shell grep -rlIm1 '^#!.*python' $(LINT_FOLDERS)))
LINT_PYTHON_SOURCE = $(filter-out tests/e2e/%,$(LINT_PYTHON))
LINT_TOOLS := $(LINT)/venv/installed

.PHONY: lint lint-checks lint-format lint-python
lint:
	@tests/dependencies install build test lint
	@$(MAKE) $(PARALLEL) --keep-going lint-checks

lint-checks: lint-format lint-python $(LINT_UNITS:%=$(LINT)/%.tidy)

lint-format:
	@clang-format --dry-run --Werror $(LINT_UNITS) $(LINT_HEADERS)

lint-python: $(LINT_TOOLS)
	@$(LINT)/venv/bin/ruff check --quiet --no-cache $(LINT_PYTHON)
	@$(LINT)/venv/bin/ruff format --quiet --no-cache --diff $(LINT_PYTHON)
	@$(if $(LINT_PYTHON_SOURCE),$(LINT)/venv/bin/mypy --cache-dir $(LINT)/mypy $(LINT_PYTHON_SOURCE))

$(LINT_TOOLS):
	/usr/bin/python3 -m venv $(LINT)/venv
	$(LINT)/venv/bin/pip install --quiet ruff==0.17.8 mypy==2.5.0
	@touch $@

# A C file's flags are those of its object, where they may be target-specific, so make is asked for them.
object_flags = $$($(MAKE) --no-print-directory -s PRINT_OBJECT_FLAGS=1 -W $1 $(call objects,$1))
tidy = clang-tidy --quiet $< -- $1 2>$@.log || { grep -v ' generated\.$$' $@.log >&2; exit 1; }

$(LINT)/%.c.tidy: %.c .clang-tidy $(LINT_HEADERS) | $(GENERATED)
	@mkdir -p $(@D)
	@$(call tidy,-std=gnu11 $(WARNINGS) $(INCLUDES) $(call object_flags,$<))
	@touch $@

$(LINT)/%.cpp.tidy: %.cpp .clang-tidy $(LINT_HEADERS) | $(GENERATED)
	@mkdir -p $(@D)
	@$(call tidy,-x c++ $(INCLUDES) $(EMULATOR_FLAGS))
	@touch $@

$(LINT)/%.cu.tidy: %.cu .clang-tidy $(LINT_HEADERS) | $(GENERATED)
	@mkdir -p $(@D)
	@$(call tidy,-x c++ $(INCLUDES) $(EMULATOR_FLAGS))
	@touch $@
