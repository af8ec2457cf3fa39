# kmoed and kmoe-convert. All but their mains is an archive, which the unit tests link too.
DAEMON_ARCHIVE := $(BUILD)/obj/daemon.a
$(DAEMON_ARCHIVE): $(call objects,$(filter-out %/main.c daemon/backend/cuda/%,$(call sources,daemon)))

$(BUILD)/bin/kmoed $(BUILD)/bin/kmoe-convert: $(DAEMON_ARCHIVE) $(KERNEL_ARCHIVE) $(PROTO_ARCHIVE)
	@mkdir -p $(@D)
	$(LINK) $(filter %.o,$^) $(filter %.a,$^) $(DAEMON_LIBS) -o $@

$(BUILD)/bin/kmoed: $(call objects,daemon/main.c)
$(BUILD)/bin/kmoe-convert: $(call objects,daemon/convert/main.c)

all: $(BUILD)/bin/kmoed $(BUILD)/bin/kmoe-convert
