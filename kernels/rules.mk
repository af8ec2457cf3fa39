# Formats and CPU kernels. Only the files named here may use more than the baseline instruction set.
KERNEL_ARCHIVE := $(BUILD)/obj/kernels.a
X86_SOURCES := $(call sources,kernels/cpu/avx2 kernels/cpu/avx512 kernels/cpu/amx)
ARM_SOURCES := $(call sources,kernels/cpu/neon)
MACHINE := $(shell $(CC) -dumpmachine 2>/dev/null)
IS_X86 := $(filter x86_64-%,$(MACHINE))
FOREIGN_SOURCES := $(if $(IS_X86),,$(X86_SOURCES)) $(if $(filter aarch64-%,$(MACHINE)),,$(ARM_SOURCES))
$(KERNEL_ARCHIVE): $(call objects,$(filter-out $(FOREIGN_SOURCES),$(call sources,kernels)))

# Tracking variables through the unrolled kernels would take most of the build's time.
# Aliasing is loose because one buffer is read as floats and as vectors.
# The alignment keeps a loop's speed from depending on what is linked before it.
# At a sanitizer's usual -O1, the tests that run models take a third longer. UBSan's checks for null and wrapped
# pointers would double the time to compile and to run, and ASan reports any access through such a pointer.
KERNEL_FLAGS := -g1 -fno-strict-aliasing -fno-math-errno -falign-functions=64 -falign-loops=32 \
    $(if $(SANITIZE),-O2 -DKMOE_SMALL_KERNELS -fno-sanitize=null -fno-sanitize=pointer-overflow,-fvect-cost-model=dynamic)
VECTOR_FLAGS := $(KERNEL_FLAGS) -mavx2 -mfma -mf16c
AVX512_FLAGS := $(VECTOR_FLAGS) -mavx512f -mavx512bw -mavx512dq -mavx512vl
$(call objects,kernels/cpu/avx2/avx2.c): OBJECT_FLAGS = $(VECTOR_FLAGS)
$(call objects,kernels/cpu/avx2/avxvnni.c): OBJECT_FLAGS = $(VECTOR_FLAGS) -mavxvnni
$(call objects,kernels/cpu/avx512/avx512.c): OBJECT_FLAGS = $(AVX512_FLAGS)
$(call objects,kernels/cpu/avx512/avx512_vnni.c): OBJECT_FLAGS = $(AVX512_FLAGS) -mavx512vnni
$(call objects,kernels/cpu/avx512/avx512_vbmi.c): OBJECT_FLAGS = $(AVX512_FLAGS) -mavx512vnni -mavx512vbmi
$(call objects,kernels/cpu/avx512/avx512_bf16.c): OBJECT_FLAGS = $(AVX512_FLAGS) -mavx512vnni -mavx512bf16
$(call objects,kernels/cpu/amx/amx.c): OBJECT_FLAGS = $(AVX512_FLAGS) -mavx512vnni
$(call objects,kernels/cpu/neon/neon.c): OBJECT_FLAGS = $(KERNEL_FLAGS) -march=armv8.2-a+dotprod
$(call objects,kernels/cpu/neon/neon_i8mm.c): OBJECT_FLAGS = $(KERNEL_FLAGS) -march=armv8.2-a+dotprod+i8mm

# The kernels assert their contracts under a sanitizer, and with ASSERTS=yes.
$(call objects,kernels/cpu/dispatch.c): OBJECT_FLAGS = $(if $(SANITIZE)$(ASSERTS),-DKMOE_ASSERTS)

# A fused multiply-add would make the encoders' bytes depend on the CPU.
ENCODER_FLAGS := -ffp-contract=off -fno-trapping-math
$(call objects,kernels/formats/fit.c kernels/formats/encoders.c): OBJECT_FLAGS = $(ENCODER_FLAGS) -funroll-loops
# Unrolled whole, the lanes' sums stay in registers, and a sanitizer's build quantises three times as fast.
$(call objects,kernels/formats/fit.c): OBJECT_FLAGS += $(if $(SANITIZE),-O3)
$(call objects,kernels/formats/floats.c kernels/formats/nf4.c): OBJECT_FLAGS = $(ENCODER_FLAGS) $(if $(SANITIZE),,-O3)
