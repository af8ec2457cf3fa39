# make bench runs the benchmarks of the CPU. tests/gpu-check runs those of a GPU.
$(BUILD)/bench/%: $(BUILD)/obj/tests/bench/%.o $(DAEMON_ARCHIVE) $(KERNEL_ARCHIVE) $(PROTO_ARCHIVE)
	@mkdir -p $(@D)
	$(LINK) $^ $(DAEMON_LIBS) -o $@

$(BUILD)/bench/masks: $(BUILD)/obj/tests/bench/masks.o $(CLIENT_ARCHIVE) $(PROTO_ARCHIVE)
	@mkdir -p $(@D)
	$(LINK) $^ $(CLIENT_LIBS) -o $@

GPU_BENCH_SOURCES := $(wildcard tests/bench/gpu_*.c)
$(BUILD)/bench/gpu_kernels: $(call cuda_objects,$(GPU_BENCH_SOURCES) $(GPU_TEST_HELPERS)) $(CUDA_OBJECTS) $(CUDA_SUPPORT)
	@mkdir -p $(@D)
	$(LINK) $^ $(CUDA_LIBS) -o $@

$(call objects,$(GPU_BENCH_SOURCES)): OBJECT_FLAGS = $(EMULATOR_INCLUDE)
$(EMULATED)/bench/gpu_kernels: $(call objects,$(GPU_BENCH_SOURCES) $(GPU_TEST_HELPERS)) $(EMULATED_OBJECTS) $(CUDA_SUPPORT)
	@mkdir -p $(@D)
	$(LINK) $^ $(EMULATOR_LIBS) -o $@
emulated-tests: $(EMULATED)/bench/gpu_kernels

# make e2e-occupancy reads ARCHITECTURE/NAME.ptx and ptxas's report on it, NAME.txt, for the GPUs that most users have.
TUNED_KERNELS := attend expand_latents gated_delta_chunks gemm gemv indexer kv_staging merge_spans
TUNED_ARCHS := $(if $(filter yes,$(CUDA)),$(filter 86 89 120,$(CUDA_TOOLKIT_ARCHS)))
PTXAS := $(BUILD)/obj/cuda/ptxas
PTXAS_REPORTS := $(foreach arch,$(TUNED_ARCHS),$(TUNED_KERNELS:%=$(PTXAS)/$(arch)/%.txt))
define compile_to_ptx
$(PTXAS)/$1/%.ptx: kernels/cuda/%.cu
	@mkdir -p $$(@D)
	@echo 'NVCC $$@'
	$(NVCC) -std=c++17 -I. $(NVCCFLAGS) -arch=sm_$1 -MMD -MP -MT $$@ -ptx $$< -o $$@
endef
# While no source tells 8.9 from 8.6, their PTX differs only in its target.
ALIKE_ARCHS := $(if $(shell grep -rlE '\b8[79]0\b|cuda_fp8' kernels/cuda),,89)
$(foreach arch,$(filter-out $(ALIKE_ARCHS),$(TUNED_ARCHS)),$(eval $(call compile_to_ptx,$(arch))))
$(PTXAS)/89/%.ptx: $(PTXAS)/86/%.ptx
	@mkdir -p $(@D)
	sed '/^\.target/s/sm_86/sm_89/' $< > $@
$(PTXAS)/%.txt: $(PTXAS)/%.ptx
	$(NVCC) $(NVCCFLAGS) -arch=sm_$(*D) -Xptxas -v -cubin $< -o $(@:.txt=.cubin) 2> $@ || { cat $@; exit 1; }
e2e-occupancy: $(PTXAS_REPORTS)
e2e-occupancy: export KMOE_PTXAS_REPORTS = $(PTXAS_REPORTS)

.PHONY: bench
$(BUILD)/bench/qwen3-30b.gguf: tests/e2e/support/model_shapes.py tests/e2e/support/model_configs.py
	@mkdir -p $(@D)
	$(PYTHON) -B $< qwen3-30b $@ --layers 12

bench: $(BUILD)/bench/sampler $(BUILD)/bench/matmul $(BUILD)/bench/attention | $(BUILD)/bin/kmoed $(BUILD)/bench/qwen3-30b.gguf
	$(BUILD)/bin/kmoed --model $(BUILD)/bench/qwen3-30b.gguf --gpus 0 --profile
	for program in $^; do $$program || exit; done
	KMOE_BIN=$(BUILD)/bin $(PYTHON) -B tests/bench/indexing.py
