# The CUDA module, which kmoed loads at run time. `make` includes it where nvcc is found.
#   make CUDA=no                leaves it out
#   make cuda CUDA_ARCHS=8.6    builds it for one kind of GPU, which is much quicker
#   make cuda NVCC=PATH         builds it with another toolkit
NVCC ?= $(firstword $(shell command -v nvcc) $(wildcard /usr/local/cuda/bin/nvcc))
CUDA ?= $(if $(NVCC),yes,no)
NVCCFLAGS ?= -O2 -lineinfo
CUDA_SERVED_ARCHS := 7.0 7.5 8.0 8.6 8.9 9.0 10.0 12.0
CUDA_TOOLKIT_ARCHS = $(patsubst compute_%,%,$(shell $(NVCC) --list-gpu-arch))
CUDA_ARCHS ?= $(filter $(CUDA_TOOLKIT_ARCHS),$(subst .,,$(CUDA_SERVED_ARCHS)))

# What the emulated build shares with this one. In tests/gpu, a file with a header is a helper; any other is a program.
CUDA_MODULE_PATH := lib/kmoe/kmoe-cuda.so
CUDA_KERNEL_SOURCES := $(wildcard kernels/cuda/*.cu)
CUDA_HOST_SOURCES := $(wildcard daemon/backend/cuda/*.c)
CUDA_SUPPORT := $(call objects,daemon/placement/workspace.c daemon/backend/gpu_scratch.c) $(KERNEL_ARCHIVE) $(PROTO_ARCHIVE)
CUDA_MODULE_FLAGS := -shared -Wl,--no-undefined,--exclude-libs,ALL,-Bsymbolic,-z,nodelete
GPU_TEST_SOURCES := $(wildcard tests/gpu/*.c)
GPU_TEST_HELPERS := $(filter $(patsubst %.h,%.c,$(wildcard tests/gpu/*.h)),$(GPU_TEST_SOURCES))
GPU_TEST_PROGRAMS := $(basename $(filter-out $(GPU_TEST_HELPERS),$(GPU_TEST_SOURCES)))

CUDA_MODULE := $(BUILD)/$(CUDA_MODULE_PATH)
cuda_objects = $(patsubst %,$(BUILD)/obj/cuda/%.o,$1)
CUDA_OBJECTS := $(call cuda_objects,$(CUDA_KERNEL_SOURCES) $(CUDA_HOST_SOURCES))

# Toolkits are laid out in several ways, and nvcc knows its own.
nvcc_setting = $(subst ",,$(shell $(NVCC) --dryrun -x cu -c /dev/null 2>&1 | sed -n 's/^.. $1=//p'))
CUDA_LIBS = $(call nvcc_setting,LIBRARIES) -lcudart_static -lstdc++ -lrt -ldl -lm

# Machine code for each architecture, and PTX of the last, which the driver compiles for newer GPUs.
cuda_targets = $(foreach arch,$1,-gencode arch=compute_$(arch),code=sm_$(arch)) \
    -gencode arch=compute_$(lastword $1),code=compute_$(lastword $1)
CUDA_COMPILE = $(NVCC) -std=c++17 -I. -Xcompiler -fPIC,-Wall,-Wextra -Wno-deprecated-gpu-targets \
    $(call cuda_targets,$(subst .,,$(CUDA_ARCHS))) $(NVCCFLAGS)

# Rewritten only when the command changes, so that another toolkit or list of architectures rebuilds the objects.
CUDA_COMMAND := $(BUILD)/obj/cuda/command
$(CUDA_COMMAND): cuda-toolkit
	@mkdir -p $(@D)
	@echo '$(CUDA_COMPILE)' | cmp -s - $@ || echo '$(CUDA_COMPILE)' > $@

.PHONY: cuda cuda-tests cuda-toolkit
cuda-toolkit:
	$(if $(NVCC),,$(error nvcc was not found; install the CUDA toolkit, or give its path as NVCC=PATH))

$(BUILD)/obj/cuda/%.cu.o: %.cu $(CUDA_COMMAND)
	@mkdir -p $(@D)
	@echo 'NVCC $@'
	$(CUDA_COMPILE) -MMD -MP -c $< -o $@

$(BUILD)/obj/cuda/%.c.o: %.c $(CUDA_COMMAND) | $(GENERATED)
	@mkdir -p $(@D)
	@echo 'CC $@'
	$(COMPILE) $(patsubst -I%,-isystem %,$(call nvcc_setting,INCLUDES)) -c $< -o $@

$(CUDA_MODULE): $(CUDA_OBJECTS) $(CUDA_SUPPORT)
	@mkdir -p $(@D)
	$(LINK) $(CUDA_MODULE_FLAGS) $^ $(CUDA_LIBS) -o $@

$(BUILD)/tests/gpu/%: $(call cuda_objects,tests/gpu/%.c $(GPU_TEST_HELPERS)) $(CUDA_OBJECTS) $(CUDA_SUPPORT)
	@mkdir -p $(@D)
	$(LINK) $^ $(CUDA_LIBS) -lcmocka -o $@

cuda: cuda-toolkit $(CUDA_MODULE)
cuda-tests: $(GPU_TEST_PROGRAMS:%=$(BUILD)/%)
all: $(if $(filter yes,$(CUDA)),cuda)
