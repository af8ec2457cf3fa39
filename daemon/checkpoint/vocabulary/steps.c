/* tokenizer.json's normalizer, pre-tokenizer, post-processor and decoder, as the protocol's few kinds of step. */
#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "daemon/checkpoint/vocabulary/builder.h"

#define KIND(name) KMOE__TEXT_STEP_KIND__TEXT_STEP_KIND_##name
#define BEHAVIOR(name) KMOE__SPLIT_BEHAVIOR__SPLIT_BEHAVIOR_##name

struct step_reader {
    struct vocabulary_builder *builder;
    const char *part; /* the key in tokenizer.json */
    bool has_ends;
};

typedef bool step_reader(struct step_reader *reader, const char *type, const struct json_object *step);

static bool refuse(const struct step_reader *reader, const char *type, const char *detail) {
    return fail(reader->builder->error, "kmoe does not implement the %s \"%.100s\"%s", reader->part, type, detail);
}

/* A regular expression that matches just `text`. NULL on failure. */
static const char *literal_pattern(struct vocabulary_builder *builder, const char *text) {
    char *pattern = builder_allocate(builder, strlen(text) + 1, sizeof "\\x{00}"), *out = pattern;
    for (const unsigned char *in = (const unsigned char *)text; pattern && *in; in++)
        out += sprintf(out, *in < 0x80 && !isalnum(*in) ? "\\x{%02x}" : "%c", *in);
    return pattern;
}

static const char *keep_string(struct vocabulary_builder *builder, const char *string) {
    return builder_keep(builder, TEXT_OF(string));
}

/* {"String": ...} or {"Regex": ...}. NULL on failure. */
static const char *read_pattern(const struct step_reader *reader, const char *type, const struct json_object *step) {
    const struct json_object *pattern = json_object_object_get(step, "pattern");
    const char *literal = json_string_or(pattern, "String", NULL), *regex = json_string_or(pattern, "Regex", NULL);
    if (literal) return literal_pattern(reader->builder, literal);
    if (regex) return strcmp(regex, "\\s+$") != 0 ? keep_string(reader->builder, regex) : TRAILING_SPACE;
    refuse(reader, type, " without a pattern");
    return NULL;
}

static bool read_normalizer(struct step_reader *reader, const char *type, const struct json_object *step) {
    static const char *const forms[] = {"NFC", "NFD", "NFKC", "NFKD"};
    struct vocabulary_builder *builder = reader->builder;
    for (int i = 0; i < 4; i++)
        if (!strcmp(type, forms[i])) return builder_add_step(builder, STAGE_NORMALIZER, KIND(NFC) + i, NULL, NULL);
    if (!strcmp(type, "Prepend")) {
        const char *text = keep_string(builder, json_string_or(step, "prepend", ""));
        return text && builder_add_step(builder, STAGE_NORMALIZER, KIND(PREPEND), NULL, text);
    }
    if (strcmp(type, "Replace") != 0) return refuse(reader, type, "");
    const char *pattern = read_pattern(reader, type, step),
               *text = keep_string(builder, json_string_or(step, "content", ""));
    return pattern && text && builder_add_step(builder, STAGE_NORMALIZER, KIND(REPLACE), pattern, text);
}

/* A NULL `pattern` is an earlier failure. */
static bool add_split(const struct step_reader *reader, const char *pattern, const char *behavior, bool invert) {
    static const char *const behaviors[] = {[BEHAVIOR(ISOLATED)] = "Isolated",
                                            [BEHAVIOR(REMOVED)] = "Removed",
                                            [BEHAVIOR(MERGED_WITH_PREVIOUS)] = "MergedWithPrevious",
                                            [BEHAVIOR(MERGED_WITH_NEXT)] = "MergedWithNext",
                                            [BEHAVIOR(CONTIGUOUS)] = "Contiguous"};
    Kmoe__TextStep *step =
        pattern ? builder_add_step(reader->builder, STAGE_PRE_TOKENIZER, KIND(SPLIT), pattern, NULL) : NULL;
    if (!step) return false;
    step->invert = invert;
    for (size_t i = 0; i < sizeof behaviors / sizeof *behaviors; i++) {
        step->behavior = (Kmoe__SplitBehavior)i;
        if (!strcmp(behavior, behaviors[i])) return true;
    }
    return refuse(reader, behavior, " as the behavior of a split");
}

/* Older files have only add_prefix_space. */
static const char *prepend_scheme(const struct json_object *step) {
    return json_flag(step, "add_prefix_space", true) ? json_string_or(step, "prepend_scheme", "always") : "never";
}

static bool read_metaspace(const struct step_reader *reader, const struct json_object *step) {
    struct vocabulary_builder *builder = reader->builder;
    const char *marker = keep_string(builder, json_string_or(step, "replacement", SPACE_MARKER)),
               *scheme = prepend_scheme(step);
    if (!marker || !builder_add_step(builder, STAGE_PRE_TOKENIZER, KIND(REPLACE), " ", marker)) return false;
    bool first = !strcmp(scheme, "first"), always = !strcmp(scheme, "always");
    if (!first && !always && strcmp(scheme, "never") != 0) return refuse(reader, scheme, " as a prepend_scheme");
    if ((first || always) && !builder_add_step(builder, STAGE_PRE_TOKENIZER,
                                               first ? KIND(ENSURE_FIRST_PREFIX) : KIND(ENSURE_PREFIX), NULL, marker))
        return false;
    return !json_flag(step, "split", true) ||
           add_split(reader, literal_pattern(builder, marker), "MergedWithNext", false);
}

static bool read_pre_tokenizer(struct step_reader *reader, const char *type, const struct json_object *step) {
    struct vocabulary_builder *builder = reader->builder;
    /* It would see the letters that stand for bytes, and not the text. */
    if (builder->message.byte_level) return refuse(reader, type, " after \"ByteLevel\"");
    if (!strcmp(type, "ByteLevel")) {
        builder->message.byte_level = true;
        if (json_flag(step, "add_prefix_space", true) &&
            !builder_add_step(builder, STAGE_PRE_TOKENIZER, KIND(ENSURE_PREFIX), NULL, " "))
            return false;
        return !json_flag(step, "use_regex", true) || add_split(reader, gpt2_pattern, "Isolated", false);
    }
    const char *behavior = json_string_or(step, "behavior", "Isolated");
    if (!strcmp(type, "Split"))
        return add_split(reader, read_pattern(reader, type, step), behavior, json_flag(step, "invert", false));
    if (!strcmp(type, "Digits"))
        return add_split(reader, "\\p{N}", json_flag(step, "individual_digits", false) ? "Isolated" : "Contiguous",
                         false);
    if (!strcmp(type, "Punctuation")) return add_split(reader, "[\\p{P}!-/:-@\\[-`{-~]", behavior, false);
    if (!strcmp(type, "WhitespaceSplit")) return add_split(reader, "\\s", "Removed", false);
    return !strcmp(type, "Metaspace") ? read_metaspace(reader, step) : refuse(reader, type, "");
}

/* Adds the ids that `item` of a template stands for. */
static bool read_template_item(const struct step_reader *reader, const struct json_object *step,
                               const struct json_object *item, uint32_t *ids, size_t *count) {
    const char *name = json_string_or(json_object_object_get(item, "SpecialToken"), "id", "");
    const struct json_object *token = json_object_object_get(json_object_object_get(step, "special_tokens"), name);
    const struct json_object *list = json_typed(token, "ids", json_type_array);
    if (!list) return fail(reader->builder->error, "the post_processor has no ids for \"%.100s\"", name);
    for (size_t i = 0; i < json_object_array_length(list); i++) {
        int64_t id = json_object_get_int64(json_object_array_get_idx(list, i));
        if (id < 0 || id >= reader->builder->token_count)
            return fail(reader->builder->error, "the post_processor adds the id %lld, which the vocabulary lacks",
                        (long long)id);
        if (*count == MAX_TEXT_STEPS)
            return fail(reader->builder->error, "the post_processor adds more than %d tokens", MAX_TEXT_STEPS);
        ids[(*count)++] = (uint32_t)id;
    }
    return true;
}

static bool read_post_processor(struct step_reader *reader, const char *type, const struct json_object *step) {
    /* It changes only the offsets of tokens in the text. */
    if (!strcmp(type, "ByteLevel")) return true;
    const struct json_object *items = json_typed(step, "single", json_type_array);
    if (strcmp(type, "TemplateProcessing") != 0 || !items) return refuse(reader, type, "");
    if (reader->has_ends) return refuse(reader, type, " twice over");
    reader->has_ends = true;
    Kmoe__Tokenizer *message = &reader->builder->message;
    message->prefix_ids = builder_allocate(reader->builder, MAX_TEXT_STEPS, sizeof(uint32_t));
    message->suffix_ids = builder_allocate(reader->builder, MAX_TEXT_STEPS, sizeof(uint32_t));
    if (!message->prefix_ids || !message->suffix_ids) return false;
    int texts = 0;
    for (size_t i = 0; i < json_object_array_length(items); i++) {
        const struct json_object *item = json_object_array_get_idx(items, i);
        if (json_object_object_get(item, "Sequence"))
            texts++;
        else if (!read_template_item(reader, step, item, texts ? message->suffix_ids : message->prefix_ids,
                                     texts ? &message->n_suffix_ids : &message->n_prefix_ids))
            return false;
    }
    return texts == 1 || refuse(reader, type, " unless it holds the text once");
}

static bool read_decoder(struct step_reader *reader, const char *type, const struct json_object *step) {
    Kmoe__Tokenizer *message = &reader->builder->message;
    /* Pieces are bytes already, and are joined. */
    if (!strcmp(type, "ByteFallback") || !strcmp(type, "Fuse")) return true;
    if (!strcmp(type, "ByteLevel")) return message->byte_level || refuse(reader, type, " without that pre_tokenizer");
    const char *marker = NULL;
    bool space = !strcmp(json_string_or(step, "content", ""), " ");
    if (!strcmp(type, "Strip") && space) {
        int start = json_object_get_int(json_object_object_get(step, "start"));
        message->strip_leading_space = start == 1;
        return (start <= 1 && !json_object_get_int(json_object_object_get(step, "stop"))) ||
               refuse(reader, type, " for more than one leading space");
    }
    if (!strcmp(type, "Replace") && space)
        marker = json_string_or(json_object_object_get(step, "pattern"), "String", NULL);
    if (!strcmp(type, "Metaspace")) {
        marker = json_string_or(step, "replacement", SPACE_MARKER);
        message->strip_leading_space = strcmp(prepend_scheme(step), "never") != 0;
    }
    if (!marker) return refuse(reader, type, "");
    message->space_marker = builder_keep(reader->builder, TEXT_OF(marker));
    return message->space_marker;
}

/* `list_key` is where a "Sequence" has its steps. The parser has bounded their depth. */
static bool read_steps(struct step_reader *reader, const struct json_object *step, const char *list_key,
                       step_reader *read) {
    if (!step) return true;
    const char *type = json_string_or(step, "type", "");
    const struct json_object *list = json_typed(step, list_key, json_type_array);
    if (strcmp(type, "Sequence") != 0 || !list) return read(reader, type, step);
    for (size_t i = 0; i < json_object_array_length(list); i++)
        if (!read_steps(reader, json_object_array_get_idx(list, i), list_key, read)) return false;
    return true;
}

bool steps_from_json(struct vocabulary_builder *builder, const struct json_object *tokenizer, bool *has_ends) {
    static const struct {
        const char *key, *list_key;
        step_reader *read;
    } parts[] = {{"normalizer", "normalizers", read_normalizer},
                 {"pre_tokenizer", "pretokenizers", read_pre_tokenizer},
                 {"post_processor", "processors", read_post_processor},
                 {"decoder", "decoders", read_decoder}};
    struct step_reader reader = {.builder = builder};
    for (size_t i = 0; i < sizeof parts / sizeof *parts; i++) {
        reader.part = parts[i].key;
        if (!read_steps(&reader, json_object_object_get(tokenizer, parts[i].key), parts[i].list_key, parts[i].read))
            return false;
    }
    *has_ends = reader.has_ends;
    return true;
}
