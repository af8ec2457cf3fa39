# Formats and CPU kernels.
KERNEL_ARCHIVE := $(BUILD)/obj/kernels.a
$(KERNEL_ARCHIVE): $(call objects,$(call sources,kernels))
