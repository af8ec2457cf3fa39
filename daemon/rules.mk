# kmoed. All but main is an archive, which the unit tests link too.
DAEMON_ARCHIVE := $(BUILD)/obj/daemon.a
$(DAEMON_ARCHIVE): $(call objects,$(filter-out daemon/main.c daemon/backend/cuda/%,$(call sources,daemon)))

$(BUILD)/bin/kmoed: $(call objects,daemon/main.c) $(DAEMON_ARCHIVE) $(KERNEL_ARCHIVE) $(PROTO_ARCHIVE)
	@mkdir -p $(@D)
	$(LINK) $^ $(DAEMON_LIBS) -o $@

all: $(BUILD)/bin/kmoed
