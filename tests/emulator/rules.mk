# make emulated: the same programs in $(EMULATED)/bin, beside a CUDA module that runs on the CPU. It needs GCC.
EMULATED := $(BUILD)/emulated
EMULATOR_INCLUDE := -Itests/emulator/include
EMULATOR_FLAGS := -std=gnu++17 $(EMULATOR_INCLUDE) -include cuda_runtime.h -Wall -Wextra -Wno-unknown-pragmas

# SANITIZE applies to the host code alone: the sanitizers cannot follow the emulator from stack to stack.
EMULATOR_COMPILE = $(CXX) $(EMULATOR_FLAGS) -I. -pthread -fPIC -O2 -g1 -fvisibility=hidden -fno-strict-aliasing \
    -fno-math-errno -fno-extern-tls-init -MMD -MP
# A call of access.cpp before each load and store, and at each misaligned address or index out of bounds.
EMULATOR_CHECKS := -fsanitize=kernel-address,alignment,bounds --param asan-instrumentation-with-call-threshold=0 \
    --param asan-stack=0 --param asan-globals=0
EMULATOR_LIBS := -lstdc++ -ldl -lm

# No sanitizer changes these objects, so its build may share the plain one's.
EMULATOR_BUILD ?= $(BUILD)
emulated_objects = $(patsubst %,$(EMULATOR_BUILD)/obj/%.o,$1)
EMULATOR_OBJECTS := $(call emulated_objects,$(wildcard tests/emulator/*.cpp))
EMULATED_OBJECTS := $(call emulated_objects,$(CUDA_KERNEL_SOURCES)) $(call objects,$(CUDA_HOST_SOURCES)) \
    $(EMULATOR_OBJECTS)

$(call objects,$(CUDA_HOST_SOURCES) $(GPU_TEST_SOURCES)): OBJECT_FLAGS = $(EMULATOR_INCLUDE)

$(EMULATOR_BUILD)/obj/%.cpp.o: %.cpp
	@mkdir -p $(@D)
	@echo 'CXX $@'
	$(EMULATOR_COMPILE) -c $< -o $@

$(EMULATOR_BUILD)/obj/%.cu.o: %.cu
	@mkdir -p $(@D)
	@echo 'CXX $@'
	$(EMULATOR_COMPILE) $(EMULATOR_CHECKS) -DKMOE_ASSERTS -x c++ -c $< -o $@

$(EMULATED)/$(CUDA_MODULE_PATH): $(EMULATED_OBJECTS) $(CUDA_SUPPORT)
	@mkdir -p $(@D)
	$(LINK) $(CUDA_MODULE_FLAGS) $^ $(EMULATOR_LIBS) -o $@

# Copies, since kmoed finds its module from its own path.
$(EMULATED)/bin/%: $(BUILD)/bin/%
	install -D $< $@

$(EMULATED)/$(MPI_MODULE_PATH): $(MPI_MODULE)
	install -D $< $@

$(EMULATED)/tests/gpu/%: $(call objects,tests/gpu/%.c $(GPU_TEST_HELPERS)) $(EMULATED_OBJECTS) $(CUDA_SUPPORT)
	@mkdir -p $(@D)
	$(LINK) $^ $(EMULATOR_LIBS) -lcmocka -o $@

# These call the daemon's code, and find the emulated module from their own paths as kmoed does.
$(addprefix $(EMULATED)/tests/,expert_moves changing_subjects mixed_steps): $(EMULATED)/tests/%: \
        $(call objects,tests/e2e/hardware/%.c) $(DAEMON_ARCHIVE) $(KERNEL_ARCHIVE) $(PROTO_ARCHIVE)
	@mkdir -p $(@D)
	$(LINK) $^ $(DAEMON_LIBS) -o $@

$(EMULATED)/tests/block_confidence: $(call objects,tests/e2e/engine/block_confidence.c) \
        $(DAEMON_ARCHIVE) $(KERNEL_ARCHIVE) $(PROTO_ARCHIVE)
	@mkdir -p $(@D)
	$(LINK) $^ $(DAEMON_LIBS) -o $@

# The daemon under the clock. Where the clock defines __wrap_NAME, the product's own calls of NAME go there.
CLOCK_C_OBJECTS := $(call objects,tests/bench/clocked.c $(wildcard tests/emulator/clock/*.c))
CLOCK_OBJECTS := $(CLOCK_C_OBJECTS) $(call emulated_objects,$(wildcard tests/emulator/clock/*.cpp))
$(CLOCK_C_OBJECTS): OBJECT_FLAGS = $(EMULATOR_INCLUDE)
$(EMULATED)/tests/clocked: $(CLOCK_OBJECTS) $(EMULATED_OBJECTS) $(DAEMON_ARCHIVE) $(KERNEL_ARCHIVE) $(PROTO_ARCHIVE)
	@mkdir -p $(@D)
	$(LD) -r $$(nm $(CLOCK_OBJECTS) | sed -n 's/.* T __wrap_/--wrap=/p') $(call objects,$(CUDA_HOST_SOURCES)) \
	    --whole-archive $(DAEMON_ARCHIVE) -o $@.o
	$(LINK) $@.o $(filter-out $(call objects,$(CUDA_HOST_SOURCES)) $(DAEMON_ARCHIVE),$^) $(DAEMON_LIBS) \
	    $(EMULATOR_LIBS) -o $@

$(call objects,tests/e2e/hardware/clock_cases.c): OBJECT_FLAGS = $(EMULATOR_INCLUDE)
$(EMULATED)/tests/clock_cases: $(call objects,tests/e2e/hardware/clock_cases.c) $(EMULATOR_OBJECTS) \
        $(call emulated_objects,$(addprefix tests/emulator/clock/,clock.cpp timeline.cpp)) $(PROTO_ARCHIVE)
	@mkdir -p $(@D)
	$(LINK) $^ $(EMULATOR_LIBS) -o $@

# The emulator's own tests. Built by nvcc, their right forms check on a real GPU what the emulator assumes.
SELFTEST_SOURCES := $(wildcard tests/emulator/selftest/*.cu)
$(EMULATED)/tests/selftest: $(call emulated_objects,$(SELFTEST_SOURCES)) $(EMULATOR_OBJECTS) $(PROTO_ARCHIVE)
	@mkdir -p $(@D)
	$(LINK) $^ $(EMULATOR_LIBS) -o $@

$(BUILD)/tests/selftest: $(call cuda_objects,$(SELFTEST_SOURCES))
	@mkdir -p $(@D)
	$(LINK) $^ $(CUDA_LIBS) -o $@

.PHONY: emulated emulated-tests
emulated: $(EMULATED)/bin/kmoed $(EMULATED)/bin/kmoe $(EMULATED)/bin/kmoe-convert $(EMULATED)/$(CUDA_MODULE_PATH)
emulated-tests: $(EMULATED)/tests/selftest $(GPU_TEST_PROGRAMS:%=$(EMULATED)/%)
