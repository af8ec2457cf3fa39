/* kmoe-convert's options. Each command takes some of the tables. */
#pragma once

#include "daemon/convert/stream/conversion.h"
#include "proto/support/option.h"

enum { OPTION_UNSET = -1 };

struct megatron_options {
    int tensor_ranks, pipeline_ranks, expert_ranks;
    int slots, stage_slots, dense_layers; /* each may be OPTION_UNSET */
    int mtp_layers;
    char *slot_list, *empty_slots, *schedule;
    bool grouped_gemm, extend_experts, split_latent, nf4;
};

struct convert_options {
    char *input, *output;
    struct manner manner;
    char *log_level, *log_file;
    bool help, version;

    char *input_type, *method, *expert_type, *pre_tokenizer;
    int64_t split_size; /* 0 for one file */
    bool no_drafts;
    bool no_tokenizer; /* for verify, which compares none */
    /* KTransformers' own, which change nothing. */
    char *pools, *resume_layer, *expert_batch;
    bool no_merge, gpu;

    struct megatron_options megatron;
    int worst;
    bool json;
};

/* Each table that has them begins with the input and the output. */
extern const struct option_spec quantize_options[], cast_options[], megatron_path_options[], megatron_options[],
    inspect_options[], verify_options[], writing_options[], common_options[];
