# kmoed and kmoe-convert. All of the daemon but main is an archive, which the converter and the unit tests link too.
DAEMON_ARCHIVE := $(BUILD)/obj/daemon.a
$(DAEMON_ARCHIVE): $(call objects,$(filter-out daemon/main.c daemon/backend/cuda/% daemon/cluster/mpi/% daemon/convert/%,\
    $(call sources,daemon)))

$(BUILD)/bin/kmoed $(BUILD)/bin/kmoe-convert: $(DAEMON_ARCHIVE) $(KERNEL_ARCHIVE) $(PROTO_ARCHIVE)
	@mkdir -p $(@D)
	$(LINK) $(filter %.o,$^) $(filter %.a,$^) $(DAEMON_LIBS) -o $@

$(BUILD)/bin/kmoed: $(call objects,daemon/main.c)
$(BUILD)/bin/kmoe-convert: $(call objects,$(call sources,daemon/convert))

all: $(BUILD)/bin/kmoed $(BUILD)/bin/kmoe-convert

# What two builds must agree on, as digests of the sources that define it and of every header that those include.
INTERFACES := $(BUILD)/gen/daemon/interfaces.h
GENERATED += $(INTERFACES)
GPU_INTERFACE := daemon/backend/cuda/cuda.h daemon/placement/workspace.c daemon/backend/gpu_scratch.c \
    $(wildcard kernels/formats/*.[ch])
MPI_INTERFACE := daemon/cluster/transport.h
RANKS_INTERFACE := daemon/cluster/handshake.c $(addprefix daemon/cluster/,link.c exchange.c)
define_digest = files=$$($(CC) -D_GNU_SOURCE -I. -MM -MG $($1)) && printf '\043define $1 0x%.16s\n' \
    "$$(printf '%s\n' $$files | grep -E '^(daemon|kernels|proto)/' | grep -vx daemon/interfaces.h | LC_ALL=C sort -u | \
    xargs cat | sha256sum)"
# Measured rates hold for one version of the kernels.
CPU_KERNELS_DIGEST := $(sort $(shell find kernels/cpu kernels/formats -type f))
CUDA_KERNELS_DIGEST := $(sort $(wildcard kernels/cuda/* kernels/formats/*))
define_version = printf '\043define $1 "%.8s"\n' "$$(cat $($1) | sha256sum)"
$(INTERFACES): $(CPU_KERNELS_DIGEST) $(CUDA_KERNELS_DIGEST)
$(INTERFACES): daemon/rules.mk $(GPU_INTERFACE) $(RANKS_INTERFACE) $(shell find daemon kernels proto -name '*.h')
	@mkdir -p $(@D)
	($(foreach name,GPU MPI RANKS,$(call define_digest,$(name)_INTERFACE) &&) \
	    $(call define_version,CPU_KERNELS_DIGEST) && $(call define_version,CUDA_KERNELS_DIGEST)) > $@
