# make demo [MODEL=PATH] [PROMPT=TEXT]
DEMO_MODEL := client/demo/tiny-austen
MODEL := $(DEMO_MODEL)
PROMPT := It was a fine morning, and

# The CUDA module takes minutes to build for every GPU, so the demo builds it for this machine's, if it has any.
LOCAL_ARCHS = $(sort $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -x '[0-9.]*'))
DEMO_ARCHS = $(if $(and $(NVCC),$(LOCAL_ARCHS)),$(filter $(subst .,,$(CUDA_ARCHS)),$(subst .,,$(LOCAL_ARCHS))))

.PHONY: demo
# As variables of the environment, the two reach the script just as they were typed.
demo: export DEMO_PATH = $(value MODEL)
demo: export DEMO_PROMPT = $(value PROMPT)
demo: dependencies
	$(MAKE) $(PARALLEL) all $(if $(DEMO_ARCHS),CUDA_ARCHS='$(DEMO_ARCHS)',CUDA=no)
	client/demo/run $(BUILD)/bin "$$DEMO_PATH" "$$DEMO_PROMPT"
