# Builds kmoe into $(BUILD). Each part's rules are beside its sources.
VERSION := 0.1.0
BUILD ?= build
CFLAGS ?= -O2 -g
# SANITIZE=address,undefined or SANITIZE=thread, with a BUILD of its own.
SANITIZE ?=

DAEMON_PACKAGES := libzmq libprotobuf-c liburing numa hwloc libsystemd json-c yaml-0.1 oniguruma libxxhash
CLIENT_PACKAGES := libzmq libprotobuf-c json-c oniguruma libutf8proc libxxhash
package_flags = $(shell pkg-config $1 $2 2>/dev/null)

WARNINGS := -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla -Wno-format-truncation
SANITIZER_FLAGS := $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all -fno-omit-frame-pointer)
INCLUDES := -I. -I$(BUILD)/gen -D_GNU_SOURCE -DKMOE_VERSION='"$(VERSION)"' \
    $(patsubst -I%,-isystem %,$(call package_flags,--cflags-only-I,$(DAEMON_PACKAGES) $(CLIENT_PACKAGES)))
COMPILE = $(CC) -std=gnu11 -pthread -fPIC $(WARNINGS) $(INCLUDES) $(CPPFLAGS) $(CFLAGS) $(SANITIZER_FLAGS) -MMD -MP
LINK = $(CC) -pthread $(CFLAGS) $(SANITIZER_FLAGS) $(LDFLAGS) -Wl,--as-needed
DAEMON_LIBS = $(call package_flags,--libs,$(DAEMON_PACKAGES)) -lm -ldl
CLIENT_LIBS = $(call package_flags,--libs,$(CLIENT_PACKAGES)) -lm

objects = $(patsubst %.c,$(BUILD)/obj/%.o,$1)
sources = $(sort $(shell find $1 -name '*.c'))

.DEFAULT_GOAL := all
.DELETE_ON_ERROR:
.SECONDARY:
.PHONY: all clean

include $(wildcard proto/rules.mk kernels/rules.mk daemon/rules.mk client/rules.mk)
include $(wildcard daemon/backend/cuda/rules.mk tests/emulator/rules.mk systemd/rules.mk tests/rules.mk tests/lint.mk)

$(BUILD)/obj/%.o: %.c | $(GENERATED)
	@mkdir -p $(@D)
	$(COMPILE) $(OBJECT_FLAGS) -c $< -o $@

$(BUILD)/obj/%.a:
	@mkdir -p $(@D)
	$(RM) $@ && $(AR) rcs $@ $^

clean:
	$(RM) -r $(BUILD)

-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)
