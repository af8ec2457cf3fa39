# Each tests/unit/test_NAME.c is a cmocka program; the other files there are helpers that any of them may use.
UNIT_SOURCES := $(wildcard tests/unit/test_*.c)
UNIT_TESTS := $(patsubst tests/unit/%.c,$(BUILD)/tests/%,$(UNIT_SOURCES))
UNIT_HELPERS := $(BUILD)/obj/unit_helpers.a
$(UNIT_HELPERS): $(call objects,$(filter-out $(UNIT_SOURCES),$(wildcard tests/unit/*.c)))

$(BUILD)/tests/test_%: $(BUILD)/obj/tests/unit/test_%.o $(UNIT_HELPERS) $(CLIENT_ARCHIVE) $(DAEMON_ARCHIVE) \
        $(KERNEL_ARCHIVE) $(PROTO_ARCHIVE)
	@mkdir -p $(@D)
	$(LINK) $^ $(DAEMON_LIBS) $(CLIENT_LIBS) -lcmocka -o $@
