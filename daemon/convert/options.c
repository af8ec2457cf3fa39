/* The tables of kmoe-convert's options. Those of quantize, cast and megatron have the names that KTransformers,
 * DeepSeek and MindSpeed-LLM gave them. */
#include "daemon/convert/options.h"

#include "daemon/checkpoint/families/settings.h"

#define AT(member) offsetof(struct convert_options, member)
#define COUNT_FROM(first) .min = (first), .max = MAX_SETTING_COUNT
#define NEEDLESS "Accepted for KTransformers' sake, and not needed"

const struct option_spec quantize_options[] = {
    {"input-path", OPTION_PATH, AT(input), "DIR", .help = "A Hugging Face folder", .letter = 'i'},
    {"output", OPTION_PATH, AT(output), "PATH",
     .help = "A file whose name ends in .gguf, or else a folder to put one in", .letter = 'o'},
    {"quant-method", OPTION_TEXT, AT(method), "MIX",
     .help = "int4 (Q4_K_M), int8 (Q8_0), Q2_K, Q3_K_S, Q3_K_M, Q3_K_L, Q4_K_S, Q5_K_S, Q5_K_M, Q6_K or BF16",
     .fallback = "int4"},
    {"expert-type", OPTION_TEXT, AT(expert_type), "TYPE",
     .help = "One type for all routed experts, such as Q3_K (default: the mix's)"},
    {"split-max-size", OPTION_SIZE, AT(split_size), "SIZE", .help = "Split the model into files of at most this size"},
    {"no-mtp", OPTION_FLAG, AT(no_drafts), .help = "Leave out the layers for multi-token prediction"},
    {"tokenizer-pre", OPTION_TEXT, AT(pre_tokenizer), "NAME",
     .help = "llama.cpp's name for the pre-tokenizer (default: one that splits text alike)"},
    {"input-type", OPTION_TEXT, AT(input_type), "TYPE",
     .help = "fp8, bf16, fp16 or fp32: check that the files hold this"},
    {"cpuinfer-threads", OPTION_INT, AT(manner.threads), "N", .help = "The same as --threads", .min = 1, .max = 4096},
    {"threadpool-count", OPTION_TEXT, AT(pools), "N", .help = NEEDLESS},
    {"no-merge-safetensor", OPTION_FLAG, AT(no_merge), .help = NEEDLESS},
    {"resume-layer", OPTION_TEXT, AT(resume_layer), "N", .help = NEEDLESS},
    {"fp8-expert-batch", OPTION_TEXT, AT(expert_batch), "N", .help = NEEDLESS},
    {"gpu", OPTION_FLAG, AT(gpu), .help = NEEDLESS},
    {0},
};

const struct option_spec cast_options[] = {
    {"input-fp8-hf-path", OPTION_PATH, AT(input), "DIR", .help = "A Hugging Face folder in FP8, NVFP4, AWQ or GPTQ",
     .letter = 'i'},
    {"output-bf16-hf-path", OPTION_PATH, AT(output), "DIR", .help = "The folder to write", .letter = 'o'},
    {0},
};

const struct option_spec megatron_path_options[] = {
    {"load-dir", OPTION_PATH, AT(input), "DIR", .help = "A Hugging Face folder of DeepSeek-V3's kind", .letter = 'i'},
    {"save-dir", OPTION_PATH, AT(output), "DIR", .help = "The folder to write", .letter = 'o'},
    {0},
};

const struct option_spec megatron_options[] = {
    {"target-tensor-parallel-size", OPTION_INT, AT(megatron.tensor_ranks), "N", .help = "Tensor ranks", .fallback = "1",
     COUNT_FROM(1)},
    {"target-pipeline-parallel-size", OPTION_INT, AT(megatron.pipeline_ranks), "N", .help = "Pipeline ranks",
     .fallback = "1", COUNT_FROM(1)},
    {"target-expert-parallel-size", OPTION_INT, AT(megatron.expert_ranks), "N", .help = "Expert ranks", .fallback = "1",
     COUNT_FROM(1)},
    {"num-layers", OPTION_INT, AT(megatron.slots), "N",
     .help = "Layers, with the no-op ones and without MTP (default: the source's)", COUNT_FROM(1)},
    {"num-layer-list", OPTION_TEXT, AT(megatron.slot_list), "A,B,...",
     .help = "The layers of each pipeline rank (default: equal shares)"},
    {"noop-layers", OPTION_TEXT, AT(megatron.empty_slots), "I,J,...", .help = "Layers that stay empty, counted from 0"},
    {"num-layers-per-virtual-pipeline-stage", OPTION_INT, AT(megatron.stage_slots), "N",
     .help = "Use virtual stages of so many layers", COUNT_FROM(1)},
    {"schedules-method", OPTION_TEXT, AT(megatron.schedule), "dualpipev",
     .help = "Give each pipeline rank two chunks, in a V"},
    {"first-k-dense-replace", OPTION_INT, AT(megatron.dense_layers), "N",
     .help = "Dense layers to keep (default: the source's)", COUNT_FROM(0)},
    {"mtp-num-layers", OPTION_INT, AT(megatron.mtp_layers), "N", .help = "Layers for multi-token prediction to keep",
     .fallback = "0", COUNT_FROM(0)},
    {"moe-grouped-gemm", OPTION_FLAG, AT(megatron.grouped_gemm), .help = "Hold a rank's experts in two tensors"},
    {"moe-tp-extend-ep", OPTION_FLAG, AT(megatron.extend_experts),
     .help = "Give tensor ranks whole experts, not slices"},
    {"mla-mm-split", OPTION_FLAG, AT(megatron.split_latent), .help = "Split attention's two up-projections into four"},
    {"qlora-nf4", OPTION_FLAG, AT(megatron.nf4), .help = "Quantise the matrices to bitsandbytes' NF4"},
    {0},
};

const struct option_spec inspect_options[] = {
    {"input-path", OPTION_PATH, AT(input), "PATH", .help = "A Hugging Face folder or a GGUF model", .letter = 'i'},
    {"json", OPTION_FLAG, AT(json), .help = "Print one JSON object"},
    {0},
};

const struct option_spec verify_options[] = {
    {"input-path", OPTION_PATH, AT(input), "DIR", .help = "The Hugging Face folder that was converted", .letter = 'i'},
    {"output", OPTION_PATH, AT(output), "PATH",
     .help = "What quantize, cast or megatron made of it. For the last, give its options again", .letter = 'o'},
    {"worst", OPTION_INT, AT(worst), "N", .help = "Tensors to list", .fallback = "10", .min = 1, .max = 100000},
    {0},
};

const struct option_spec writing_options[] = {
    {"overwrite", OPTION_FLAG, AT(manner.overwrite),
     .help = "Replace finished output, and give up unfinished work that a change has made useless"},
    {0},
};

const struct option_spec common_options[] = {
    {"dry-run", OPTION_FLAG, AT(manner.dry_run), .help = "Make all checks that need only headers, and write nothing"},
    {"threads", OPTION_INT, AT(manner.threads), "N",
     .help = "Threads (default: all that affinity and the CPU quota allow)", .min = 1, .max = 4096, .letter = 't'},
    {"log-level", OPTION_TEXT, AT(log_level), "LEVEL", .help = "error, warning, info or debug", .fallback = "info"},
    {"log-file", OPTION_PATH, AT(log_file), "FILE", .help = "Append the log to this file too"},
    {"help", OPTION_FLAG, AT(help), .help = "Show this", .letter = 'h'},
    {"version", OPTION_FLAG, AT(version), .help = "Show the version"},
    {0},
};
