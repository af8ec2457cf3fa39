# Each tests/unit/test_NAME.c is a cmocka program; the other files there are helpers that any of them may use.
UNIT_SOURCES := $(wildcard tests/unit/test_*.c)
UNIT_TESTS := $(patsubst tests/unit/%.c,$(BUILD)/tests/%,$(UNIT_SOURCES))
UNIT_HELPERS := $(BUILD)/obj/unit_helpers.a
$(UNIT_HELPERS): $(call objects,$(filter-out $(UNIT_SOURCES),$(wildcard tests/unit/*.c)))

# The kernels that this CPU cannot run.
CPU_FEATURES := $(shell grep -m 1 ^flags /proc/cpuinfo)
unless_cpu_has = $(if $(filter $1,$(CPU_FEATURES)),,$(filter %/$2.c,$(if $(IS_X86),$(X86_SOURCES))))
UNREACHED_SOURCES := $(call unless_cpu_has,avx_vnni,avxvnni) $(call unless_cpu_has,avx512bw,avx512) \
    $(call unless_cpu_has,avx512_vnni,avx512_vnni) $(call unless_cpu_has,avx512vbmi,avx512_vbmi) \
    $(call unless_cpu_has,avx512_bf16,avx512_bf16) $(call unless_cpu_has,amx_int8,amx)

# The kernels beyond AVX2 once more, through SIMDe, with install_NAME renamed to simde_NAME. Where all but AMX's run
# natively, the others are built only once KMOE_EMULATE=1 has asked. A sanitizer's build may share the plain one's.
NEEDS_ALL_SIMDE := $(strip $(filter-out %/amx.c,$(UNREACHED_SOURCES)) $(findstring clang,$(CC)) $(KMOE_EMULATE) \
    $(wildcard $(EMULATOR_BUILD)/obj/simde/kernels/cpu/avx512))
SIMDE_SOURCES := $(filter $(if $(NEEDS_ALL_SIMDE),%,%/amx.c),$(filter-out %/avx2.c,$(if $(IS_X86),$(X86_SOURCES))))
SIMDE_OBJECTS := $(if $(filter thread,$(SANITIZE)),,$(SIMDE_SOURCES:%.c=$(EMULATOR_BUILD)/obj/simde/%.o))
$(EMULATOR_BUILD)/obj/simde/%.o: %.c
	@mkdir -p $(@D)
	@echo 'CC $@'
	$(COMPILE) $(VECTOR_FLAGS) -O1 -Wno-psabi -DKMOE_SIMDE -Dinstall_$(*F)=simde_$(*F) -c $< -o $@

# A sanitizer sees nothing in the kernels that this CPU cannot run, so its build takes those from the plain one too.
# Tests of threads run only the widest kernels.
ifneq ($(EMULATOR_BUILD),$(BUILD))
SUPERSEDED_SOURCES := $(if $(filter thread,$(SANITIZE)),\
    $(if $(filter avx512bw,$(CPU_FEATURES)),$(wildcard kernels/cpu/avx2/*.c)))
$(call objects,$(sort $(UNREACHED_SOURCES) $(SUPERSEDED_SOURCES))): $(BUILD)/%: $(EMULATOR_BUILD)/%
	install -D $< $@
$(call objects,tests/unit/tables.c): OBJECT_FLAGS = -DSIMDE_IS_UNSANITIZED
endif

$(BUILD)/tests/test_%: $(BUILD)/obj/tests/unit/test_%.o $(SIMDE_OBJECTS) $(UNIT_HELPERS) \
        $(CLIENT_ARCHIVE) $(DAEMON_ARCHIVE) $(KERNEL_ARCHIVE) $(PROTO_ARCHIVE)
	@mkdir -p $(@D)
	$(LINK) $^ $(DAEMON_LIBS) $(CLIENT_LIBS) -lcmocka -o $@

# make check runs all tests on one build. make unit-NAME and make e2e-NAME run one file, test_NAME.
PYTHON ?= /usr/bin/python3
UNIT_CHECKS := $(UNIT_TESTS:$(BUILD)/tests/test_%=unit-%)
E2E_FILES := $(wildcard tests/e2e/*/test_*.py)
E2E_CHECKS := $(patsubst test_%.py,e2e-%,$(notdir $(E2E_FILES)))
# $(call marked,NAME) gives the checks whose files have pytest.mark.NAME or, in C, the comment "Marker: NAME".
# tests/e2e/pytest.ini says what each marker means.
marked = $(patsubst test_%.c,unit-%,$(patsubst test_%.py,e2e-%,\
    $(notdir $(shell grep -lE '(pytest\.mark\.|Marker: )$1\b' $(UNIT_SOURCES) $(E2E_FILES)))))
GPU_CHECKS := $(GPU_TEST_PROGRAMS:tests/gpu/%=gpu-%)
# Every file waits for all programs that any of them runs, so that none can start one while it is being linked.
E2E_PROGRAMS := $(addprefix $(BUILD)/,bin/kmoed bin/kmoe bin/kmoe-convert lib/$(LIBKMOE_SONAME) lib/pkgconfig/kmoe.pc)
E2E_PROGRAMS += $(patsubst tests/e2e/preload/%.c,$(BUILD)/tests/%.so,$(wildcard tests/e2e/preload/*.c))
ifeq ($(filter thread,$(SANITIZE)),)
E2E_PROGRAMS += emulated $(if $(filter yes,$(MPI)),$(MPI_MODULE) $(EMULATED)/$(MPI_MODULE_PATH)) \
    $(addprefix $(EMULATED)/tests/,block_confidence changing_subjects clocked expert_moves)
endif
ifeq ($(SANITIZE),)
E2E_PROGRAMS += emulated-tests $(addprefix $(EMULATED)/tests/,clock_cases mixed_steps)
endif

# GCC 12's sanitizers cannot start under the wider address randomisation of recent kernels.
RUN_TEST = $(if $(SANITIZE),UBSAN_OPTIONS=print_stacktrace=1 $(shell setarch -R true 2>/dev/null && echo setarch -R))
# With TIMES=FILE, each check adds a line to that: its user, system and elapsed seconds, and its name.
RUN_TEST += $(if $(TIMES),.ci/timed $(TIMES) '$@ $(SANITIZE)')
announce = @echo '== $@$(if $(SANITIZE), under $(SANITIZE))'

.PHONY: test test-asan test-tsan check check-threads $(UNIT_CHECKS) $(E2E_CHECKS) $(GPU_CHECKS)
$(UNIT_CHECKS): unit-%: $(BUILD)/tests/test_%
	$(announce)
	$(RUN_TEST) $< 2>&1

# A fixture that is not stored whole is made here for the tests in C.
UNPACKED := $(EMULATOR_BUILD)/tests/fixtures
$(call objects,tests/unit/test_load.c): OBJECT_FLAGS = -DUNPACKED='"$(UNPACKED)/"'
$(UNPACKED)/%/case.json: tests/fixtures/%/case.json
	$(PYTHON) -B tests/e2e/support/seeded.py $(<D) $(@D) && touch $@
$(BUILD)/tests/test_load: | $(UNPACKED)/models/qwen3-moe-wide-experts/case.json

$(GPU_CHECKS): gpu-%: $(EMULATED)/tests/gpu/%
	$(announce)
	$(RUN_TEST) $< 2>&1

$(BUILD)/tests/%.so: tests/e2e/preload/%.c
	@mkdir -p $(@D)
	$(CC) -D_GNU_SOURCE -U_FORTIFY_SOURCE $(WARNINGS) -O2 -pthread -fPIC -shared $< -o $@

# The real openai and anthropic packages, which Debian lacks.
SDK_VENV ?= $(BUILD)/tests/sdks
$(SDK_VENV)/installed: tests/e2e/support/sdks.txt
	/usr/bin/python3 -m venv --system-site-packages $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check --no-compile -r $<
	touch $@

$(call marked,sdk): $(SDK_VENV)/installed
$(call marked,sdk): PYTHON = $(SDK_VENV)/bin/python
e2e-gpu_threads: emulated
e2e-install e2e-manuals: manuals
# With a cache of its own, Python ignores the system's. If it could not fill it, each start would compile numpy and pytest.
PYTHON_CACHE = PYTHONPYCACHEPREFIX=$(abspath $(EMULATOR_BUILD))/pycache PYTHONDONTWRITEBYTECODE=
$(E2E_CHECKS): e2e-%: $(E2E_PROGRAMS)
	$(announce)
	KMOE_BIN=$(BUILD)/bin SANITIZE=$(SANITIZE) OPENBLAS_NUM_THREADS=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
	    $(PYTHON_CACHE) $(RUN_TEST) $(PYTHON) -m pytest -q -rfEs -p no:cacheprovider $(filter %/test_$*.py,$(E2E_FILES))

# No sanitizer sees into emulated kernels, so the GPU kernels' tests run in the plain build alone.
check: $(filter-out $(if $(SANITIZE),$(call marked,plain_only) $(GPU_CHECKS)),\
    $(call marked,slow) $(GPU_CHECKS) $(call marked,plain_only) $(E2E_CHECKS) $(UNIT_CHECKS))
check-threads: $(call marked,threads)

TEST_FLAGS = $(PARALLEL) --keep-going --output-sync=target
test:
	systemd/dependencies build mpi test browser
	KMOE_LEAVE_TO_ASAN=1 $(MAKE) $(TEST_FLAGS) check
	$(MAKE) $(TEST_FLAGS) test-tsan test-asan
	@echo 'All tests passed.'

# These two share the cores, so that neither's last test leaves any idle.
test-asan test-tsan: $(KERNEL_ARCHIVE)
test-asan:
	$(MAKE) check BUILD=$(BUILD)/asan EMULATOR_BUILD=$(BUILD) SDK_VENV=$(SDK_VENV) SANITIZE=address,undefined
test-tsan:
	$(MAKE) check-threads BUILD=$(BUILD)/tsan EMULATOR_BUILD=$(BUILD) SANITIZE=thread
