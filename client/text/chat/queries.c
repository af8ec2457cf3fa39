/* What llama-server's clients ask about the model's text without running it: tokens, their text, and its properties. */
#include "client/lib/message_json.h"
#include "client/text/chat/turn.h"
#include "client/text/json/build.h"

/* What an answer takes for each token, as a tree and as text. */
enum { ID_BYTES = 128, PIECE_BYTES = 1536 };

static bool read_id(const struct chat_model *model, struct json_object *item, const char *list, size_t index,
                    int32_t *id, struct chat_failure *failure) {
    *id = json_object_get_int(item);
    size_t count = model->tokenizer->message->n_piece_lengths;
    struct json_path place = json_path_item(list, index);
    return (json_object_is_type(item, json_type_int) && (size_t)*id < count) ||
           refuse(failure, place.text, "%s must be a token's id, from 0 to %zu", place.text, count - 1);
}

/* `content` is a text, or a list of texts and ids. Only a text at its start gets the BOS. */
static bool encode_content(const struct chat_model *model, struct json_object *content, unsigned flags,
                           struct array *ids, struct chat_failure *failure) {
    bool list = json_object_is_type(content, json_type_array);
    if (content && !list && !check_type(content, "content", json_type_string, failure)) return false;
    for (size_t i = 0; i < (list ? json_count(content) : content != NULL); i++, flags &= KMOE_TEXT_CONTROL) {
        struct json_object *item = list ? json_object_array_get_idx(content, i) : content;
        int32_t id;
        if (json_object_is_type(item, json_type_string)) {
            enum kmoe_result result = tokenizer_encode(model->tokenizer, json_text(item), flags, ids, &failure->error);
            if (result) return failure_set(failure, result, "content"), false;
        } else if (!read_id(model, item, "content", i, &id, failure)) {
            return false;
        } else if (!array_append(ids, &id, 1, sizeof id, &failure->error)) {
            return lack_memory(failure);
        }
    }
    return true;
}

/* A piece that is part of a character is a list of bytes. */
static struct json_object *piece_json(const struct chat_model *model, int32_t id, char *scratch) {
    struct span piece = {scratch, decoder_piece(model->tokenizer, id, scratch)};
    if (utf8_valid_length(piece) == piece.length) return OBJECT("id", WHOLE(id), "piece", json_span(piece));
    struct json_object *bytes = EMPTY_LIST;
    for (size_t i = 0; i < piece.length; i++) json_push(bytes, WHOLE((uint8_t)scratch[i]));
    return OBJECT("id", WHOLE(id), "piece", bytes);
}

static struct json_object *tokenize(const struct chat_model *model, struct json_object *request,
                                    struct chat_failure *failure) {
    bool special = false, parses = true, pieces = false;
    struct json_object *content = json_member(request, "content"), *tokens = NULL;
    const char *other = json_member(request, "prompt")     ? "prompt"
                        : json_member(request, "messages") ? "messages"
                                                           : NULL;
    if (!content && other)
        return (void)refuse(failure, other,
                            "%s is not supported; send a text as content, which /apply-template makes of messages",
                            other),
               NULL;
    struct array ids = {0}, scratch = {0};
    bool ok =
        member_flag(request, "", "add_special", &special, failure) &&
        member_flag(request, "", "parse_special", &parses, failure) &&
        member_flag(request, "", "with_pieces", &pieces, failure) &&
        encode_content(model, content,
                       (special ? KMOE_TEXT_PREFIX | KMOE_TEXT_SUFFIX : 0) | (parses ? KMOE_TEXT_CONTROL : 0), &ids,
                       failure) &&
        ((memory_take(ids.count * (pieces ? PIECE_BYTES : ID_BYTES)) &&
          array_reserve(&scratch, model->tokenizer->pieces.longest + 1, 1, &failure->error) && (tokens = EMPTY_LIST)) ||
         lack_memory(failure));
    for (size_t i = 0; ok && i < ids.count; i++) {
        int32_t id = ((const int32_t *)ids.items)[i];
        json_push(tokens, pieces ? piece_json(model, id, scratch.items) : WHOLE(id));
    }
    array_free(&ids);
    array_free(&scratch);
    return ok ? OBJECT("tokens", tokens) : NULL;
}

static struct json_object *detokenize(const struct chat_model *model, struct json_object *request,
                                      struct chat_failure *failure) {
    enum { ANSWER_COPIES = 16 }; /* in the tree, and then escaped in two buffers */
    struct json_object *tokens;
    if (!member_get(request, "", "tokens", json_type_array, &tokens, failure)) return NULL;
    struct kmoe_decoder *decoder = kmoe_decoder_open(model->tokenizer, KMOE_TEXT_CONTROL);
    struct array text = {0};
    bool ok = decoder || lack_memory(failure);
    for (size_t i = 0, count = json_count(tokens); ok && i <= count; i++) {
        int32_t id = 0;
        ok = i == count || read_id(model, json_object_array_get_idx(tokens, i), "tokens", i, &id, failure);
        struct span piece;
        piece.bytes =
            i == count || !ok ? kmoe_decode_end(decoder, &piece.length) : kmoe_decode(decoder, id, &piece.length);
        ok = ok && ((memory_take(ANSWER_COPIES * piece.length) && text_append(&text, piece, &failure->error)) ||
                    lack_memory(failure));
    }
    struct json_object *answer = ok ? OBJECT("content", json_span(text_span(&text))) : NULL;
    kmoe_decoder_close(decoder);
    array_free(&text);
    return answer;
}

static struct json_object *properties(struct chat_model *model, const Kmoe__Status *status, struct json_object *request,
                                      struct chat_failure *failure) {
    struct chat_turn turn = {.model = model, .request = request, .input = CHAT_PROMPT};
    bool ok = settings_read(&turn, status->model, failure);
    array_free(&turn.end_ids);
    if (!ok) return NULL;
    const struct kmoe_generate_options *options = &turn.options;
    struct json_object *limit = WHOLE(options->max_tokens ? (int64_t)options->max_tokens : -1);
    struct json_object *sampling =
        OBJECT("temperature", real_json(options->temperature), "top_k", WHOLE(options->top_k), "top_p",
               real_json(options->top_p), "min_p", real_json(options->min_p), "repeat_penalty",
               real_json(options->repetition_penalty ? options->repetition_penalty : 1), "presence_penalty",
               real_json(options->presence_penalty), "frequency_penalty", real_json(options->frequency_penalty),
               "n_predict", limit, "max_tokens", SHARED(limit), "reasoning_budget_tokens", WHOLE(turn.thinking_budget));
    const Kmoe__Tokenizer *tokenizer = model->tokenizer->message;
    struct json_object *answer =
        OBJECT("default_generation_settings",
               OBJECT("params", sampling, "n_ctx", WHOLE(status->cache ? status->cache->context : 0)), "model_alias",
               json_string(status->model->name), "model_path", json_string(status->model->path), "modalities",
               OBJECT("vision", TRUTH(false), "video", TRUTH(false), "audio", TRUTH(false)), "chat_template",
               json_string(model->usual.source), "chat_template_caps",
               OBJECT("supports_tools", TRUTH(true), "supports_tool_calls", TRUTH(true), "supports_parallel_tool_calls",
                      TRUTH(true), "supports_system_role", TRUTH(true)),
               "bos_token", json_string(tokenizer->bos_token), "eos_token", json_string(tokenizer->eos_token),
               "build_info", json_string(status->daemon_version), "endpoint_slots", TRUTH(false), "endpoint_props",
               TRUTH(false), "endpoint_metrics", TRUTH(true), "is_sleeping", TRUTH(false));
    if (strcmp(model->usual.source, model->for_tools.source) != 0)
        EXTEND(answer, "chat_template_tool_use", json_string(model->for_tools.source));
    return answer;
}

struct json_object *chat_query(struct chat *chat, struct kmoe *client, enum chat_query_kind kind,
                               struct json_object *request, struct chat_failure *failure) {
    const Kmoe__Status *status;
    struct chat_model *model = chat_model_get(chat, client, &status, failure);
    if (!model) return NULL;
    struct json_object *answer = kind == CHAT_TOKENIZE     ? tokenize(model, request, failure)
                                 : kind == CHAT_DETOKENIZE ? detokenize(model, request, failure)
                                                           : properties(model, status, request, failure);
    chat_model_release(model);
    return answer;
}
