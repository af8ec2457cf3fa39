/* Choosing a checkpoint's family, and reading the settings that all families have. */
#include "daemon/checkpoint/families/families.h"

#include <inttypes.h>
#include <json-c/json.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/checkpoint/families/family.h"
#include "daemon/checkpoint/files.h"
#include "daemon/checkpoint/index.h"
#include "proto/support/refusals.h"

static const struct family *const families[] = {
    &family_deepseek_v3, &family_deepseek_v2,  &family_glm4_moe,    &family_glm4_moe_lite,
    &family_gpt_oss,     &family_granite_moe,  &family_kimi_k2,     &family_minimax_m2,
    &family_minimax_m3,  &family_mixtral,      &family_llama,       &family_qwen2_moe,
    &family_qwen3,       &family_qwen3_moe,    &family_qwen3_next,  &family_qwen3_5,
    &family_qwen3_5_moe, &family_deepseek_v32, &family_deepseek_v4, &family_deepseek_v41,
    &family_glm_moe_dsa, &family_gemma4,       &family_qwen4_exp,   &family_qwen4_moe,
    &family_qwen4,       &family_glm5_next,    &family_qwen2,       NULL,
};

static const struct family *const drafter_families[] = {&family_dspark_deepseek, &family_dspark_gemma4, &family_dflash,
                                                        &family_eagle3, NULL};

static const struct family *drafter_family_of(const struct checkpoint *checkpoint) {
    for (size_t i = 0; drafter_families[i]; i++)
        if (drafter_families[i]->recognises(checkpoint)) return drafter_families[i];
    return NULL;
}

bool family_is_drafter(const struct checkpoint *checkpoint) {
    return drafter_family_of(checkpoint);
}

/* GGUF's general.* keys. */
static struct excerpt general_text(const struct settings *s, const char *key, const char *fallback) {
    struct settings general = *s;
    general.architecture = "general";
    return setting_text(&general, NULL, key, fallback);
}

/* Families may share an architecture in GGUF. */
static bool is_first_with(const struct settings *s, size_t family) {
    for (size_t i = 0; s->metadata && i < family; i++)
        if (strcmp(families[i]->architecture, families[family]->architecture) == 0) return false;
    return true;
}

/* A multimodal model's text_config need not have a model_type of its own, which is the whole model's with "_text". */
static bool is_named(const char *own, const char *name) {
    size_t length = strlen(name);
    return !strncmp(own, name, length) && (!own[length] || !strcmp(own + length, "_text"));
}

static const struct family *choose_family(struct settings *s, const struct checkpoint *checkpoint) {
    struct excerpt name = s->metadata ? general_text(s, "architecture", "") : setting_text(s, "model_type", NULL, "");
    char known[512] = "";
    for (size_t i = 0; families[i]; i++) {
        const struct family *family = families[i];
        const char *own = s->metadata ? family->architecture : family->model_type;
        s->architecture = family->architecture;
        s->defaults = family->defaults;
        if (s->metadata && family->ollama_architecture && strcmp(family->ollama_architecture, name.text) == 0) {
            s->architecture = family->ollama_architecture;
            return family;
        }
        if (is_named(own, name.text) && (!s->metadata || !family->claims || family->claims(s, checkpoint)))
            return family;
        size_t used = strlen(known);
        if (is_first_with(s, i)) snprintf(known + used, sizeof known - used, "%s%s", i ? ", " : "", own);
    }
    if (*name.text)
        faults_add(s->faults, "%s: " UNKNOWN_ARCHITECTURE " \"%s\"; it runs %s", s->origin, name.text, known);
    else
        faults_add(s->faults, "%s has no \"%s\", which names the architecture; kmoe runs %s", s->origin,
                   s->metadata ? "general.architecture" : "model_type", known);
    return NULL;
}

/* GGUF's own name, or else the file's or folder's. A Hugging Face cache has it in "models--OWNER--NAME". */
static char *model_name(const struct checkpoint *checkpoint, const struct settings *s) {
    struct excerpt given = general_text(s, "name", "");
    if (*given.text) return strdup(given.text);
    char resolved[PATH_MAX];
    const char *path = checkpoint->folder && realpath(checkpoint->folder, resolved) ? resolved : checkpoint->path;
    const char *start = strrchr(path, '/'), *cached = strstr(path, "/models--"), *end = NULL;
    start = start ? start + 1 : path;
    struct part_name part;
    if (!checkpoint->folder) {
        end = part_name_parse(start, &part) && part.stem_length ? start + part.stem_length - 1 : strrchr(start, '.');
    } else if (cached && (cached = strstr(cached + strlen("/models--"), "--"))) {
        start = cached + 2;
        end = strchr(start, '/');
    }
    return strdup(excerpt_of(start, end ? end - start : (int64_t)strlen(start)).text);
}

/* GGUF need not give the vocabulary's size: the embedding has it. */
static int64_t vocabulary_size(const struct checkpoint *checkpoint, const struct settings *s) {
    const struct tensor *rows = checkpoint_find(checkpoint, "token_embd.weight");
    if (!rows) rows = checkpoint_find(checkpoint, "output.weight");
    return setting_count(s, "vocab_size", "vocab_size", !s->metadata ? REQUIRED : rows ? (double)rows->shape[0] : 1, 1);
}

static bool has_in_block(const struct checkpoint *checkpoint, int block, const char *name) {
    char full[64];
    snprintf(full, sizeof full, "blk.%d.%s", block, name);
    return checkpoint_find(checkpoint, full);
}

/* GGUF counts the MTP layers among its blocks, with their tensors or without. But DeepSeek-V4's files announce one that
 * they do not count, so a block with none of an MTP layer's own tensors is the model's. */
static void count_layers(const struct settings *s, struct blueprint *b) {
    struct description *d = b->description;
    b->mtp_layers = setting_count(s, "num_nextn_predict_layers", "nextn_predict_layers", 0, 0);
    int counted = s->metadata ? b->mtp_layers : 0;
    d->layers = setting_count(s, "num_hidden_layers", "block_count", REQUIRED, counted + 1) - counted;
    for (; counted > 0 && has_in_block(b->checkpoint, d->layers, "attn_norm.weight"); counted--) {
        if (has_in_block(b->checkpoint, d->layers, "nextn.eh_proj.weight") ||
            has_in_block(b->checkpoint, d->layers, "nextn.enorm.weight"))
            break;
        d->layers++;
        b->mtp_layers--;
    }
    if (b->checkpoint->draft_path && !b->mtp_layers) b->mtp_layers = 1;
}

static void configure_common(const struct settings *s, const struct family *family, struct blueprint *b) {
    struct description *d = b->description;
    count_layers(s, b);
    d->hidden = setting_count(s, "hidden_size", "embedding_length", REQUIRED, 1);
    d->vocabulary = vocabulary_size(b->checkpoint, s);
    d->context =
        (int64_t)fmin(ceil(setting_positive(s, "max_position_embeddings", "context_length", REQUIRED)), INT32_MAX);
    b->mixer.heads = setting_count(s, "num_attention_heads", "attention.head_count", REQUIRED, 1);
    d->norm_epsilon =
        (float)setting_positive(s, "rms_norm_eps", "attention.layer_norm_rms_epsilon", s->metadata ? REQUIRED : 1e-6);
    d->routing = (struct routing){.groups = 1, .top_groups = 1, .scale = 1};
    b->gating = SWIGLU;
    d->embedding_scale = d->residual_scale = d->logit_scale = 1;
    b->dense_width =
        setting_count(s, "intermediate_size", "feed_forward_length",
                      family->recognises || setting_given(s, NULL, "expert_feed_forward_length") ? 0 : REQUIRED, 0);
    setting_choice(s, "hidden_act", NULL, (const char *const[]){"silu", "swish", family->activation, NULL});
    if (setting_flag(s, "mlp_bias", NULL, false)) setting_refuse(s, "mlp_bias", NULL, "kmoe's MLPs have no biases");
    if (!family->recognises && !setting_flag(s, NULL, "attention.causal", true))
        setting_refuse(s, NULL, "attention.causal", "kmoe runs only models that generate text");
    if (d->layers > b->checkpoint->tensor_count) {
        if (!b->checkpoint->incomplete)
            setting_refuse(s, "num_hidden_layers", "block_count", "the model has only %" PRId64 " tensors",
                           b->checkpoint->tensor_count);
        s->faults->sizes_unknown = true;
        d->layers = 1;
    }
    /* Settings may announce MTP layers that the files lack. Each takes memory here, and any that is there has tensors.
     */
    if (b->mtp_layers > b->checkpoint->tensor_count + 1) b->mtp_layers = (int)b->checkpoint->tensor_count + 1;
}

/* The speculators format nests the settings of a drafter's layers. */
static const struct family *choose_drafter_family(struct settings *s, const struct blueprint *b) {
    const struct family *family = drafter_family_of(b->checkpoint);
    if (!family || (!b->target && family->shares_folder && !s->metadata)) return choose_family(s, b->checkpoint);
    if (!b->target) {
        faults_add(s->faults, "%s " ONLY_A_DRAFTER "; give the model with --model, and this with --draft-model",
                   b->checkpoint->path);
        return NULL;
    }
    struct json_object *nested = setting_json(s, "transformer_layer_config");
    if (json_object_is_type(nested, json_type_object)) s->config = nested;
    s->architecture = family->architecture;
    s->defaults = family->defaults;
    return family;
}

static void describe(struct settings *s, struct blueprint *b) {
    struct description *d = b->description;
    const struct checkpoint *checkpoint = b->checkpoint;
    bool tied_outside = setting_flag(s, "tie_word_embeddings", NULL, s->metadata != NULL);
    struct json_object *text = setting_json(s, "text_config");
    if (json_object_object_get(text, "model_type")) s->config = text;
    const struct family *family = choose_drafter_family(s, b);
    if (!family) return;
    if (checkpoint->tensor_count == 0 && !checkpoint->incomplete) {
        faults_add(s->faults, "%s has no weights; to serve its tokenizer alone, add --vocab-only", checkpoint->path);
        return;
    }
    if (json_object_is_type(text, json_type_object)) s->config = text;
    configure_quantisation(s, json_object_object_get(text, "quantization_config") ? text : checkpoint->config, b);
    b->tied = (s->config == text && setting_flag(s, "tie_word_embeddings", NULL, false)) || tied_outside;

    configure_common(s, family, b);
    d->family = family->model_type;
    d->architecture = family->architecture;
    d->chat_template = family->chat_template;
    d->name = model_name(checkpoint, s);
    b->sparse = calloc(d->layers + b->mtp_layers, sizeof *b->sparse);
    b->windowed = calloc(d->layers + b->mtp_layers, sizeof *b->windowed);
    int64_t layers = d->layers + b->mtp_layers;
    int *kinds = calloc(4 * layers, sizeof *kinds);
    if (kinds) b->kinds = (struct layer_kinds){kinds, kinds + layers, kinds + 2 * layers, kinds + 3 * layers};
    d->layer = calloc(layers, sizeof *d->layer);
    d->ropes = calloc(MAX_ROPES, sizeof *d->ropes);
    if (!d->layer || !d->ropes || !d->name || !b->windowed || !b->sparse || !kinds) {
        faults_add(s->faults, "out of memory");
        return;
    }
    family->configure(s, b);
    describe_layers(s, family, b);
    if (!s->faults->count && !b->has_target_settings) name_unread_settings(s, b);
    if (!s->faults->sizes_unknown) describe_weights(family, b, s->faults);
}

static void describe_blueprint(struct blueprint blueprint, struct faults *faults) {
    const struct checkpoint *checkpoint = blueprint.checkpoint;
    bool gguf = checkpoint->kind == CHECKPOINT_GGUF;
    char origin[PATH_MAX];
    snprintf(origin, sizeof origin, "%s%s", checkpoint->path, gguf ? "" : "/config.json");
    struct settings settings = {.origin = origin,
                                .config = checkpoint->config,
                                .metadata = gguf ? &checkpoint->metadata : NULL,
                                .faults = faults,
                                .read = lh_kptr_table_new(128, NULL)};
    *blueprint.description = (struct description){.drafting.method = blueprint.target ? DRAFT_MODEL : DRAFT_NONE};
    if (settings.read) {
        describe(&settings, &blueprint);
        lh_table_free(settings.read);
    } else {
        faults_add(faults, "out of memory");
    }
    free(blueprint.sparse);
    free(blueprint.windowed);
    free(blueprint.kinds.recurrent);
}

void family_describe(const struct checkpoint *checkpoint, struct json_object *rope_scaling,
                     struct description *description, struct faults *faults) {
    describe_blueprint(
        (struct blueprint){.description = description, .checkpoint = checkpoint, .rope_scaling = rope_scaling}, faults);
}

void family_describe_drafter(const struct checkpoint *checkpoint, const struct description *target,
                             struct description *description, struct faults *faults) {
    describe_blueprint((struct blueprint){.description = description, .checkpoint = checkpoint, .target = target},
                       faults);
}

const char *family_chat_template(const struct checkpoint *checkpoint) {
    struct settings s = {.origin = checkpoint->path,
                         .metadata = checkpoint->kind == CHECKPOINT_GGUF ? &checkpoint->metadata : NULL,
                         .faults = &(struct faults){.quiet = true},
                         .read = lh_kptr_table_new(128, NULL)};
    bool ok =
        s.read && (s.metadata || file_read_json(checkpoint->folder, "config.json", &s.config, &(struct error){""}));
    const struct family *family = ok ? choose_family(&s, checkpoint) : NULL;
    if (s.read) lh_table_free(s.read);
    json_object_put(s.config);
    return family ? family->chat_template : NULL;
}
