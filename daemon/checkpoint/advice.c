/* The sampling that a model's files recommend, from generation_config.json or GGUF's general.sampling keys. */
#include <math.h>

#include "daemon/checkpoint/vocabulary/builder.h"
#include "proto/support/json.h"

#define GGUF_PREFIX "general.sampling."

const struct advice_key advice_keys[ADVICE_KEYS] = {
    {"top_k", GGUF_PREFIX "top_k", offsetof(struct sampling_defaults, top_k), 1e9},
    {"top_p", GGUF_PREFIX "top_p", offsetof(struct sampling_defaults, top_p), 1},
    {"min_p", GGUF_PREFIX "min_p", offsetof(struct sampling_defaults, min_p), 1},
    {"temperature", GGUF_PREFIX "temp", offsetof(struct sampling_defaults, temperature), 1e6},
    {"repetition_penalty", GGUF_PREFIX "penalty_repeat", offsetof(struct sampling_defaults, repetition_penalty), 1e6},
};

/* `value` is NaN for what is no number. A negative one, such as a top_k of -1, means off. */
static bool set(struct vocabulary_builder *builder, const struct advice_key *key, const char *name, double value) {
    struct sampling_defaults *advice = &builder->advice;
    float *member = (float *)((char *)advice + key->offset);
    bool whole = member == &advice->top_k;
    if (!isfinite(value) || value > key->max || (value < 0 && member == &advice->temperature) ||
        (whole && value != floor(value)))
        return fail(builder->error,
                    "\"%s\" must be a %snumber from 0 to %.0f, with no quotes; correct it, or remove it", name,
                    whole ? "whole " : "", key->max);
    if (!advice->given) *advice = (struct sampling_defaults){.given = true, .temperature = 1};
    *member = (float)fmax(value, 0);
    return true;
}

static const struct advice_key *find_key(const char *name, bool gguf) {
    for (const struct advice_key *key = advice_keys; key < advice_keys + ADVICE_KEYS; key++)
        if (!strcmp(name, gguf ? key->gguf : key->json)) return key;
    return NULL;
}

static bool read_member(struct vocabulary_builder *builder, const char *name, struct json_object *value) {
    const struct advice_key *key = find_key(name, false);
    bool number = json_is_number(value);
    if (key) return set(builder, key, name, number ? json_object_get_double(value) : NAN);
    if (!strcmp(name, "do_sample"))
        return json_object_is_type(value, json_type_boolean) ||
               fail(builder->error, "\"do_sample\" must be true or false, with no quotes; correct it, or remove it");
    if (!name_matches(name, "_* *_token_id transformers_version use_cache output_* trust_remote_code"))
        unused_add(&builder->unused, UNUSED_SAMPLING, name);
    return true;
}

bool advice_from_json(struct vocabulary_builder *builder, struct json_object *config, const char *folder) {
    if (!config) return true;
    json_object_object_foreach(config, name, value) {
        if (!value || read_member(builder, name, value)) continue;
        const char *text = json_object_to_json_string(value);
        error_prefix(builder->error, "%s/generation_config.json has %s", folder,
                     excerpt_of(text, (int64_t)strlen(text)).text);
        return false;
    }
    if (!json_flag(config, "do_sample", true)) builder->advice.given = true, builder->advice.temperature = 0;
    return true;
}

bool advice_from_gguf(struct vocabulary_builder *builder, const struct metadata *metadata) {
    for (int64_t i = 0; i < metadata->count; i++) {
        const struct metadata_value *value = &metadata->values[i];
        struct excerpt name = excerpt_of(value->key.bytes, value->key.length);
        const struct advice_key *key = find_key(name.text, true);
        double number = NAN;
        if (!value->array && value->type != METADATA_BOOL) metadata_number(value, 0, &number);
        if (key && !set(builder, key, name.text, number)) return false;
        if (!key && name_matches(name.text, GGUF_PREFIX "* tokenizer.ggml.suppress_tokens"))
            unused_add(&builder->unused, UNUSED_SAMPLING, name.text);
    }
    return true;
}
