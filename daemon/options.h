/* kmoed's options, from the command line and a configuration file. */
#pragma once

#include "daemon/checkpoint/families/quant_mix.h"
#include "daemon/model/model.h"
#include "daemon/placement/expert_counts.h"
#include "daemon/placement/placement.h"
#include "daemon/server/access.h"

enum speculation_choice { SPECULATION_AUTO, SPECULATION_OFF, SPECULATION_NGRAM, SPECULATION_MTP };

struct daemon_options {
    char *model, *draft_model, *config, *isa, *expert_counts;
    char *cache_dir;
    int64_t cache_disk; /* 0 if no folder is used */
    struct access access;
    struct placement_options placement;
    enum hot_experts hot_experts;
    struct json_object *rope_scaling; /* as in config.json; NULL leaves the model's */
    const struct quant_mix *quant;    /* or NULL */
    int deferred_experts;
    enum overlap_choice batch_overlap;
    enum speculation_choice speculation;
    int draft_tokens;
    double drain_seconds, link_seconds;
    int profile_tokens;
    bool no_prefix_cache, no_graphs, vocab_only, plan, measure, profile, json, verbose, help, version;

    /* As they were typed; the members above hold their meaning. */
    char *vram_text, *hot_experts_text, *rules, *cache_type_text, *rope_scaling_text, *quant_text, *speculation_text,
        *ngram_table_text, *batch_overlap_text;
    int cache_tokens, yarn_original;
    int64_t cache_ram;
    double rope_scale;
};

/* `arguments` holds no program name. Every failure is one of usage. Either way, call daemon_options_free. */
bool daemon_options_read(struct daemon_options *options, int count, char **arguments, struct error *error);
void daemon_options_free(struct daemon_options *options);

void daemon_options_print_help(FILE *stream);
