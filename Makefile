# Builds kmoe into $(BUILD). Each part's rules are beside its sources, and `make help` lists the targets.
VERSION := 0.1.0
BUILD ?= build
# SANITIZE=address,undefined or SANITIZE=thread, with a BUILD of its own.
SANITIZE ?=
DEBUG_FLAGS ?= -g
CFLAGS ?= $(if $(SANITIZE),-O1 -g1,-O2 $(DEBUG_FLAGS))

DAEMON_PACKAGES := libzmq libprotobuf-c liburing numa hwloc libsystemd json-c yaml-0.1 oniguruma libutf8proc \
    libxxhash nettle zlib
CLIENT_PACKAGES := libzmq libprotobuf-c json-c oniguruma libutf8proc libxxhash libmicrohttpd libcurl libedit nettle \
    libsystemd
package_flags = $(shell pkg-config $1 $2 2>/dev/null)

WARNINGS := -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla \
    $(if $(findstring clang,$(CC)),,-Wno-format-truncation)
SANITIZER_FLAGS := $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all -fno-omit-frame-pointer)
INCLUDES := -I. -I$(BUILD)/gen -D_GNU_SOURCE -DKMOE_VERSION='"$(VERSION)"' \
    $(patsubst -I%,-isystem %,$(call package_flags,--cflags-only-I,$(DAEMON_PACKAGES) $(CLIENT_PACKAGES)))
COMPILE = $(CC) -std=gnu11 -pthread -fPIC $(WARNINGS) $(INCLUDES) $(CPPFLAGS) $(CFLAGS) $(SANITIZER_FLAGS) -MMD -MP
# At a fixed address, a program does not spend each start on relocating the sanitizers' megabytes of tables.
LINK = $(CC) -pthread $(CFLAGS) $(SANITIZER_FLAGS) $(if $(SANITIZE),-no-pie) $(LDFLAGS) -Wl,--as-needed
DAEMON_LIBS = $(call package_flags,--libs,$(DAEMON_PACKAGES)) -lm -ldl -lresolv
CLIENT_LIBS = $(call package_flags,--libs,$(CLIENT_PACKAGES)) -lm

objects = $(patsubst %.c,$(BUILD)/obj/%.o,$1)
sources = $(sort $(shell find $1 -name '*.c'))

.DEFAULT_GOAL := all
.DELETE_ON_ERROR:
.SECONDARY:
.PHONY: all clean dependencies libraries help
MAKEFLAGS += --no-builtin-rules --no-print-directory
ifneq ($(V),1)
.SILENT:
endif

# For the targets that set up a machine. They go on in a second make, which sees what the first has installed.
PARALLEL = $(if $(filter -j%,$(MAKEFLAGS)),,-j$(shell nproc))

include proto/rules.mk kernels/rules.mk daemon/rules.mk client/rules.mk
include daemon/backend/cuda/rules.mk daemon/cluster/mpi/rules.mk tests/emulator/rules.mk
include client/demo/rules.mk systemd/rules.mk tests/rules.mk tests/lint.mk tests/bench/rules.mk tests/fuzz/rules.mk

dependencies:
	systemd/dependencies build

$(GENERATED): | libraries
libraries:
	command -v protoc-c >/dev/null && command -v $(firstword $(CC)) >/dev/null && \
	    pkg-config --print-errors --short-errors --exists $(DAEMON_PACKAGES) $(CLIENT_PACKAGES) || \
	    { echo 'The compiler, protoc-c or a library is missing; "make dependencies" installs them.' >&2; exit 1; }

$(BUILD)/obj/%.o: %.c | $(GENERATED)
	@mkdir -p $(@D)
	@echo 'CC $@'
	$(COMPILE) $(OBJECT_FLAGS) -c $< -o $@

$(BUILD)/obj/%.a:
	@mkdir -p $(@D)
	$(RM) $@ && $(AR) rcs $@ $^

clean:
	$(RM) -r $(BUILD)

help:
	@echo 'make               kmoed, kmoe, kmoe-convert, libkmoe and manuals in $(BUILD)/, and the modules for CUDA and MPI where those are found'
	@echo 'make dependencies  install the packages that the build needs'
	@echo 'make demo          set up, build, and generate text; takes MODEL=PATH and PROMPT=TEXT'
	@echo 'make install       copy to PREFIX ($(PREFIX)), under DESTDIR; make uninstall undoes it'
	@echo 'make deb           set up, and build Debian packages in $(BUILD)/; kmoe-cuda too where CUDA 12 is found, or with NVCC=PATH'
	@echo 'make test          set up, and run all tests, also under sanitizers'
	@echo 'make check         run the tests on one build; make unit-NAME or e2e-NAME runs one file'
	@echo 'make lint          set up, and run the formatters and linters'
	@echo 'make fuzz          set up, and run each fuzz target briefly; FUZZ_SECONDS=N runs them longer'
	@echo 'make emulated      the programs in $(BUILD)/emulated/, with two GPUs emulated on the CPU'
	@echo 'make bench         run the benchmarks'
	@echo 'make clean         remove $(BUILD)/'
	@echo 'With V=1, each command is shown.'

-include $(shell find $(sort $(BUILD)/obj $(EMULATOR_BUILD)/obj) -name '*.d' 2>/dev/null)
