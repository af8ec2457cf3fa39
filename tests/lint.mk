# make lint: clang-format and clang-tidy on C, C++ and CUDA; ruff on all Python, and mypy on all but its tests;
# shellcheck on scripts; systemd-analyze on the units; structure.py on tags and on the order of the folders.
LINT_FOLDERS := .ci proto kernels daemon client systemd tests docs
lint_files = $(sort $(foreach pattern,$1,$(shell find $(LINT_FOLDERS) -type f -name '$(pattern)')))
lint_scripts = $(shell find $(LINT_FOLDERS) -type f -executable -exec awk '/^#!.*$1/ {print FILENAME} {nextfile}' {} +)
LINT_PYTHON = $(sort $(call lint_files,*.py) $(call lint_scripts,python))
LINT_VENV := $(BUILD)/lint/venv

.PHONY: lint lint-structure lint-format lint-python lint-shell lint-unit lint-tidy tidy
lint:
	systemd/dependencies build mpi test lint
	$(MAKE) $(PARALLEL) --keep-going --output-sync=target \
	    lint-structure lint-format lint-python lint-shell lint-unit lint-tidy
	@echo 'Lint found nothing.'

lint-structure:
	tests/lint/structure.py

lint-format:
	clang-format --dry-run --Werror $(call lint_files,*.c *.h *.cpp *.cu *.cuh)

lint-python: $(LINT_VENV)/installed
	$(LINT_VENV)/bin/ruff check --quiet --no-cache $(LINT_PYTHON)
	$(LINT_VENV)/bin/ruff format --quiet --no-cache --diff $(LINT_PYTHON)
	$(LINT_VENV)/bin/mypy --no-error-summary --cache-dir $(LINT_VENV)/cache $(filter-out tests/e2e/%,$(LINT_PYTHON))

$(LINT_VENV)/installed: tests/lint.mk
	$(PYTHON) -m venv $(LINT_VENV)
	$(LINT_VENV)/bin/pip install --quiet --disable-pip-version-check ruff==0.17.8 mypy==2.5.0
	touch $@

lint-shell:
	shellcheck $(call lint_scripts,sh$$)

# systemd-analyze wants the program to exist, and only warns of a key that it does not know.
lint-unit: override PREFIX = $(abspath $(BUILD))/lint/unit
lint-unit:
	install -D /bin/true $(PREFIX)/bin/kmoed
	install -D /bin/true $(PREFIX)/bin/kmoe
	$(call fill_in,systemd/kmoe-gateway.service.in) > $(PREFIX)/kmoe-gateway.service
	$(call fill_in,systemd/kmoed.service.in) > $(PREFIX)/kmoed.service
	$(call fill_in,systemd/kmoed.service.in,%i) > $(PREFIX)/kmoed@.service
	$(call fill_in,systemd/kmoed-hosts.service.in) > $(PREFIX)/kmoed-hosts.service
	$(call fill_in,systemd/kmoed-user.service.in) > $(PREFIX)/kmoed-user.service
	findings=$$(systemd-analyze verify --recursive-errors=no $(PREFIX)/*.service 2>&1) && [ -z "$$findings" ] || \
	    { echo "$$findings" >&2; exit 1; }
	findings=$$(systemd-analyze security --offline=yes --threshold=30 $(PREFIX)/kmoed.service 2>&1) || \
	    { echo "$$findings" >&2; exit 1; }
	findings=$$(systemd-analyze security --offline=yes --threshold=20 $(PREFIX)/kmoe-gateway.service 2>&1) || \
	    { echo "$$findings" >&2; exit 1; }

# clang-tidy takes the compiler's place in a build of its own, whose objects are empty. So it sees each file's own
# flags, and looks again only at what changed. FILES=... narrows it.
lint-tidy:
	$(MAKE) BUILD=$(BUILD)/lint tidy

ifeq ($(MAKECMDGOALS),tidy)
FILES := $(filter-out $(if $(IS_X86),,$(X86_SOURCES)),$(call lint_files,*.c *.cpp *.cu))
TIDY_C := $(call objects,$(filter %.c,$(FILES)))
TIDY_CUDA := $(patsubst %,$(BUILD)/obj/%.o,$(filter %.cu,$(FILES)))
tidy: $(TIDY_C) $(TIDY_CUDA) $(if $(filter %.cpp,$(FILES)),$(BUILD)/obj/UnifiedSource.o)

define run_tidy
	@mkdir -p $(@D)
	@echo 'TIDY $<'
	$(CC) $(filter-out -march=%,$1) -MM -MP -MT $@ -MF $(@:.o=.d) $<
	clang-tidy --quiet --config-file=.clang-tidy $< -- $(TIDY_FLAGS) $1 -fno-caret-diagnostics
	touch $@
endef

$(call objects,$(ARM_SOURCES)): TIDY_FLAGS := --target=aarch64-linux-gnu -isystem /usr/aarch64-linux-gnu/include
$(TIDY_C): $(BUILD)/obj/%.o: %.c .clang-tidy | $(GENERATED)
	$(call run_tidy,-std=gnu11 $(WARNINGS) $(INCLUDES) $(filter-out -f%,$(OBJECT_FLAGS)))

# CUDA is read as the emulator reads it, so no toolkit is needed.
$(TIDY_CUDA): $(BUILD)/obj/%.o: % .clang-tidy
	$(call run_tidy,-x c++ -I. $(EMULATOR_FLAGS))

# Most of a C++ file's time goes on the standard headers, so all are read as one. Under this name, the analyzer looks
# into included sources too.
$(BUILD)/obj/UnifiedSource.o: $(BUILD)/UnifiedSource.cpp .clang-tidy
	$(call run_tidy,-I. $(EMULATOR_FLAGS))

$(BUILD)/UnifiedSource.cpp: $(call lint_files,*.cpp)
	@mkdir -p $(@D)
	printf '#include "%s"\n' $^ > $@
endif
