# make bench runs the benchmarks of the CPU. tests/gpu-check runs those of a GPU.
$(BUILD)/bench/%: $(BUILD)/obj/tests/bench/%.o $(DAEMON_ARCHIVE) $(KERNEL_ARCHIVE) $(PROTO_ARCHIVE)
	@mkdir -p $(@D)
	$(LINK) $^ $(DAEMON_LIBS) -o $@

$(BUILD)/bench/masks: $(BUILD)/obj/tests/bench/masks.o $(CLIENT_ARCHIVE) $(PROTO_ARCHIVE)
	@mkdir -p $(@D)
	$(LINK) $^ $(CLIENT_LIBS) -o $@

$(BUILD)/bench/gpu_kernels: $(call cuda_objects,tests/bench/gpu_kernels.c $(GPU_TEST_HELPERS)) \
        $(CUDA_OBJECTS) $(CUDA_SUPPORT)
	@mkdir -p $(@D)
	$(LINK) $^ $(CUDA_LIBS) -o $@

# For clang-tidy, which has no toolkit.
$(call objects,tests/bench/gpu_kernels.c): OBJECT_FLAGS = $(EMULATOR_INCLUDE)

.PHONY: bench
$(BUILD)/bench/qwen3-30b.gguf: tests/e2e/support/model_shapes.py tests/e2e/support/model_configs.py
	@mkdir -p $(@D)
	$(PYTHON) -B $< qwen3-30b $@ --layers 12

bench: $(BUILD)/bench/sampler $(BUILD)/bench/matmul | $(BUILD)/bin/kmoed $(BUILD)/bench/qwen3-30b.gguf
	$(BUILD)/bin/kmoed --model $(BUILD)/bench/qwen3-30b.gguf --gpus 0 --profile
	for program in $^; do $$program || exit; done
	KMOE_BIN=$(BUILD)/bin $(PYTHON) -B tests/bench/indexing.py
