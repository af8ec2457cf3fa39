/* The prompt that asks a model to fill in the middle (FIM), between a prefix and a suffix. */
#include <stdio.h>

#include "client/text/chat/history.h"

enum fim_token { FIM_PREFIX, FIM_SUFFIX, FIM_MIDDLE, FIM_REPOSITORY, FIM_FILE, FIM_END, FIM_TOKEN_COUNT };
enum { MAX_SPELLINGS = 10 };

/* As Qwen, StarCoder and Granite, DeepSeek, Code Llama, GLM and others spell them. */
static const char *const spellings[FIM_TOKEN_COUNT][MAX_SPELLINGS] = {
    {"<|fim_prefix|>", "<fim_prefix>", "<fim-prefix>", "<｜fim▁begin｜>", "<PRE>", "▁<PRE>", "<|code_prefix|>",
     "<|prefix|>"},
    {"<|fim_suffix|>", "<fim_suffix>", "<fim-suffix>", "<｜fim▁hole｜>", "<SUF>", "▁<SUF>", "<|code_suffix|>",
     "<|suffix|>"},
    {"<|fim_middle|>", "<fim_middle>", "<fim-middle>", "<｜fim▁end｜>", "<MID>", "▁<MID>", "<|code_middle|>",
     "<|middle|>"},
    {"<|repo_name|>", "<|fim_repo|>", "<fim-repo>", "<REPO>", "<reponame>"},
    {"<|file_sep|>"},
    {"<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<PAD>", "[PAD]", "<|endoftext|>", "<|EOT|>", "<EOT>", "▁<EOT>"},
};

struct infill {
    struct chat_turn *turn;
    int32_t ids[FIM_TOKEN_COUNT]; /* -1 for those that the model lacks */
    const char *names[FIM_TOKEN_COUNT];
    struct array text;
    struct chat_failure *failure;
};

bool is_infill_token(struct span name) {
    for (int kind = 0; kind < FIM_TOKEN_COUNT; kind++)
        for (const char *const *spelling = spellings[kind]; *spelling; spelling++)
            if (span_is(name, *spelling)) return true;
    return false;
}

static int32_t find_token(const struct kmoe_tokenizer *tokenizer, const char *name) {
    for (size_t i = 0; i < tokenizer->message->n_added_tokens; i++) {
        const Kmoe__AddedToken *token = tokenizer->message->added_tokens[i];
        if (span_is((struct span){(const char *)token->content.data, token->content.len}, name))
            return (int32_t)token->id;
    }
    /* Code Llama's are ordinary pieces, in which a space stands for the mark. */
    char spaced[16];
    if (strncmp(name, "▁", strlen("▁")) != 0) return -1;
    snprintf(spaced, sizeof spaced, " %s", name + strlen("▁"));
    int32_t id = pieces_find(&tokenizer->pieces, span_of(name));
    return id >= 0 ? id : pieces_find(&tokenizer->pieces, span_of(spaced));
}

/* Any of these tokens ends the middle. */
static bool find_tokens(struct infill *infill) {
    struct chat_turn *turn = infill->turn;
    for (int kind = 0; kind < FIM_TOKEN_COUNT; kind++) {
        infill->ids[kind] = -1;
        for (const char *const *name = spellings[kind]; *name; name++) {
            int32_t id = find_token(turn->model->tokenizer, *name);
            if ((uint32_t)id >= turn->vocabulary) continue;
            if (infill->ids[kind] < 0) infill->ids[kind] = id, infill->names[kind] = *name;
            if (!array_append(&turn->end_ids, &id, 1, sizeof id, &infill->failure->error))
                return lack_memory(infill->failure);
        }
    }
    return (infill->ids[FIM_PREFIX] >= 0 && infill->ids[FIM_SUFFIX] >= 0 && infill->ids[FIM_MIDDLE] >= 0) ||
           fail_with(infill->failure, KMOE_UNSUPPORTED, "suffix",
                     "%s has no fill-in-the-middle tokens; leave out the suffix, or use a model that has them, such "
                     "as Qwen3-Coder",
                     turn->model_name);
}

/* Control tokens in it stay text. */
static bool add_text(struct infill *infill, struct span text) {
    struct chat_turn *turn = infill->turn;
    struct error *error = &infill->failure->error;
    if (!text_append(&infill->text, text, error)) return lack_memory(infill->failure);
    return prompt_check_size(turn, infill->text.count, "prompt", infill->failure) &&
           (token_cache_encode(&turn->model->cache, &turn->salt, text, TEXT_LATER_PART, &turn->ids, error) ||
            (failure_set(infill->failure, KMOE_INVALID_ARGUMENT, "prompt"), false));
}

static bool add_part(struct infill *infill, enum fim_token kind, struct span text) {
    struct error *error = &infill->failure->error;
    bool ok = text_append(&infill->text, span_of(infill->names[kind]), error) &&
              array_append(&infill->turn->ids, &infill->ids[kind], 1, sizeof(int32_t), error);
    return ok ? add_text(infill, text) : lack_memory(infill->failure);
}

static bool start_file(struct infill *infill, struct span name) {
    bool ok = infill->ids[FIM_FILE] >= 0 ? add_part(infill, FIM_FILE, name)
                                         : add_text(infill, span_of("\n\n--- ")) && add_text(infill, name);
    return ok && add_text(infill, span_of("\n"));
}

/* Other files come first, in the form of a repository where the model has one. */
static bool add_files(struct infill *infill, struct json_object *files) {
    struct chat_failure *failure = infill->failure;
    if (!json_count(files)) return true;
    if (infill->ids[FIM_REPOSITORY] >= 0 && !add_part(infill, FIM_REPOSITORY, span_of("project\n"))) return false;
    for (size_t i = 0; i < json_count(files); i++) {
        struct json_path place = json_path_item("input_extra", i);
        struct json_object *file = item_at(files, i), *name, *text;
        if (!check_type(file, place.text, json_type_object, failure) ||
            !member_get(file, place.text, "filename", json_type_string, &name, failure) ||
            !member_need(file, place.text, "text", json_type_string, &text, failure) ||
            !start_file(infill, name ? json_text(name) : span_of("snippet")) || !add_text(infill, json_text(text)))
            return false;
    }
    return infill->ids[FIM_FILE] < 0 || start_file(infill, span_of("current"));
}

bool prompt_from_infill(struct chat_turn *turn, struct chat_failure *failure) {
    const Kmoe__Tokenizer *tokenizer = turn->model->tokenizer->message;
    struct infill infill = {.turn = turn, .failure = failure};
    struct json_object *prefix, *suffix, *files;
    bool ok =
        member_need(turn->request, "", "prompt", json_type_string, &prefix, failure) &&
        member_get(turn->request, "", "suffix", json_type_string, &suffix, failure) &&
        member_get(turn->request, "", "input_extra", json_type_array, &files, failure) && find_tokens(&infill) &&
        (array_append(&turn->ids, tokenizer->prefix_ids, tokenizer->n_prefix_ids, sizeof(int32_t), &failure->error) ||
         lack_memory(failure)) &&
        add_files(&infill, files) && add_part(&infill, FIM_PREFIX, json_text(prefix)) &&
        add_part(&infill, FIM_SUFFIX, json_text(suffix)) && add_part(&infill, FIM_MIDDLE, span_of(""));
    turn->prompt = (struct jinja_output){infill.text.items, NULL, infill.text.count};
    return ok;
}
