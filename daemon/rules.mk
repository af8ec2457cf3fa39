# kmoed and kmoe-convert. All of the daemon but main is an archive, which the converter and the unit tests link too.
DAEMON_ARCHIVE := $(BUILD)/obj/daemon.a
$(DAEMON_ARCHIVE): $(call objects,$(filter-out daemon/main.c daemon/backend/cuda/% daemon/backend/mpi/% daemon/convert/%,\
    $(call sources,daemon)))

$(BUILD)/bin/kmoed $(BUILD)/bin/kmoe-convert: $(DAEMON_ARCHIVE) $(KERNEL_ARCHIVE) $(PROTO_ARCHIVE)
	@mkdir -p $(@D)
	$(LINK) $(filter %.o,$^) $(filter %.a,$^) $(DAEMON_LIBS) -o $@

$(BUILD)/bin/kmoed: $(call objects,daemon/main.c)
$(BUILD)/bin/kmoe-convert: $(call objects,$(call sources,daemon/convert))

all: $(BUILD)/bin/kmoed $(BUILD)/bin/kmoe-convert
