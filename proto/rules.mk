# The protocol's generated code, and the C that the daemon and the clients share.
GENERATED := $(BUILD)/gen/proto/kmoe.pb-c.h
PROTO_OBJECTS := $(call objects,$(call sources,proto)) $(BUILD)/obj/proto/kmoe.pb-c.o
PROTO_ARCHIVE := $(BUILD)/obj/proto.a
$(PROTO_ARCHIVE): $(PROTO_OBJECTS)

$(BUILD)/gen/%.pb-c.c $(BUILD)/gen/%.pb-c.h: %.proto
	@mkdir -p $(@D)
	protoc-c --c_out=$(BUILD)/gen $<

$(BUILD)/obj/%.pb-c.o: $(BUILD)/gen/%.pb-c.c
	@mkdir -p $(@D)
	$(COMPILE) -c $< -o $@

# Nothing calls what it defines, so the linker would leave it in the archive.
$(BUILD)/bin/kmoed $(BUILD)/bin/kmoe: $(if $(filter thread,$(SANITIZE)),$(call objects,proto/support/thread_sanitizer.c))
