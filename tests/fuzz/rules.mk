# make fuzz: a short, seeded run of each libFuzzer target, under ASan and UBSan. It needs clang.
#   make fuzz FUZZ_SECONDS=600 FUZZERS=gguf    runs one for that long, and keeps what it learns in $(BUILD)/fuzz/corpus
FUZZERS ?= $(patsubst tests/fuzz/fuzz_%.c,%,$(wildcard tests/fuzz/fuzz_*.c))
FUZZ_RUNS := $(FUZZERS:%=fuzz-%)
FUZZ_FLAGS = -timeout=10 -max_len=32768 -close_fd_mask=2 -dict=$(BUILD)/seeds/words -artifact_prefix=$(BUILD)/$*- \
    $(if $(FUZZ_SECONDS),-max_total_time=$(FUZZ_SECONDS) -print_final_stats=1 $(BUILD)/corpus/$*,-seed=1 -runs=1500)

.PHONY: fuzz $(FUZZ_RUNS)
# Optimising would take longer than a short run does.
fuzz:
	systemd/dependencies build test fuzz
	$(MAKE) $(TEST_FLAGS) $(if $(FUZZ_SECONDS),BUILD=$(BUILD)/fuzz,BUILD=$(BUILD)/fuzz/brief CFLAGS='-O0 -g1') \
	    CC=clang SANITIZE=address,undefined,fuzzer-no-link $(FUZZ_RUNS)

$(BUILD)/obj/readers.a: $(call objects,daemon/options.c daemon/server/requests.c daemon/engine/job.c \
    tests/fuzz/trials.c tests/fuzz/bytes.c tests/unit/replies.c \
    $(addprefix client/gateway/,blocks.c fault.c guard.c field.c order.c route.c transcript.c page/page.c) \
    $(addprefix client/gateway/,builtin_tools.c catalog.c custom_tool.c extensions.c thinking.c) \
    $(wildcard client/gateway/read_*.c) \
    $(call sources,daemon/checkpoint daemon/placement client/lib client/text kernels/formats))

$(BUILD)/fuzzers/http: LDFLAGS += -Wl,--wrap=connection_status,--wrap=kmoe_tokenizer_open

$(BUILD)/fuzzers/%: $(BUILD)/obj/tests/fuzz/fuzz_%.o $(BUILD)/obj/readers.a $(PROTO_ARCHIVE)
	@mkdir -p $(@D)
	$(LINK) -fsanitize=fuzzer $^ $(DAEMON_LIBS) $(CLIENT_LIBS) -o $@

$(BUILD)/seeds/words: tests/fuzz/seeds.py
	PYTHONPATH=tests/e2e/support $(PYTHON) -B $< $(@D)

# libFuzzer writes its finds into the first folder, so a seeded run starts from an empty one.
$(FUZZ_RUNS): fuzz-%: $(BUILD)/fuzzers/% $(BUILD)/seeds/words
	$(announce)
	$(RM) -r $(BUILD)/finds/$* && mkdir -p $(BUILD)/corpus/$* $(BUILD)/finds/$*
	$(RUN_TEST) $< $(FUZZ_FLAGS) $(BUILD)/finds/$* $(BUILD)/seeds/$* > $(BUILD)/$*.log 2>&1 || { tail -n 80 $(BUILD)/$*.log; exit 1; }
	grep -E 'DONE|^Done' $(BUILD)/$*.log
