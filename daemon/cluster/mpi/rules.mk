# The MPI module, which kmoed loads under mpirun. `make` includes it where Open MPI is found; MPI=no leaves it out.
MPI_PACKAGE := ompi-c
MPI ?= $(shell pkg-config --exists $(MPI_PACKAGE) 2>/dev/null && echo yes)
MPI_MODULE_PATH := lib/kmoe/kmoe-mpi.so
MPI_MODULE := $(BUILD)/$(MPI_MODULE_PATH)
MPI_OBJECTS := $(call objects,daemon/cluster/mpi/module.c)

$(MPI_OBJECTS): OBJECT_FLAGS = $(patsubst -I%,-isystem %,$(call package_flags,--cflags-only-I,$(MPI_PACKAGE)))
$(MPI_MODULE): $(MPI_OBJECTS) $(PROTO_ARCHIVE)
	@mkdir -p $(@D)
	$(LINK) -shared -Wl,--exclude-libs,ALL,-z,nodelete $^ $(call package_flags,--libs,$(MPI_PACKAGE)) -o $@

all: $(if $(filter yes,$(MPI)),$(MPI_MODULE))
