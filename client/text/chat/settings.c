/* A request's sampling, stop strings and response format. */
#include <math.h>

#include "client/text/chat/turn.h"

enum { MAX_STOP_STRING_LENGTH = 1024 };

/* For a model whose files recommend nothing. */
#define USUAL_TEMPERATURE 0.7F
#define USUAL_TOP_P 0.95F

static bool read_sampling(struct json_object *request, const Kmoe__Sampling *advice,
                          struct kmoe_generate_options *options, struct chat_failure *failure) {
    options->temperature = advice ? advice->temperature : USUAL_TEMPERATURE;
    options->top_p = !advice ? USUAL_TOP_P : advice->top_p > 0 ? advice->top_p : 1;
    options->min_p = advice ? advice->min_p : 0;
    options->repetition_penalty = advice ? advice->repetition_penalty : 0;
    int64_t top_k = advice ? advice->top_k : 0, seed = 0;
    if (!member_real(request, "temperature", 0, 100, &options->temperature, failure) ||
        !member_real(request, "top_p", 0, 1, &options->top_p, failure) ||
        !member_real(request, "min_p", 0, 1, &options->min_p, failure) ||
        !member_whole(request, "top_k", -1, INT32_MAX, &top_k, failure) ||
        !member_real(request, "repeat_penalty", 0.001, 1000, &options->repetition_penalty, failure) ||
        !member_real(request, "repetition_penalty", 0.001, 1000, &options->repetition_penalty, failure) ||
        !member_real(request, "presence_penalty", -1000, 1000, &options->presence_penalty, failure) ||
        !member_real(request, "frequency_penalty", -1000, 1000, &options->frequency_penalty, failure) ||
        !member_whole(request, "seed", -0x1p63, 0x1p64, &seed, failure))
        return false;
    /* The protocol reads a top-p of 0 as "off"; to a user it means the likeliest token. */
    options->top_k = options->top_p == 0 ? 1 : top_k < 0 ? 0 : (uint32_t)top_k;
    struct json_object *given = json_object_object_get(request, "seed");
    options->seeded = given && seed != -1; /* llama.cpp's clients send -1 for a fresh one */
    options->seed = seed < 0 ? (uint64_t)seed : json_object_get_uint64(given);
    return true;
}

static bool read_amounts(struct chat_turn *turn, struct chat_failure *failure) {
    struct json_object *request = turn->request;
    struct kmoe_generate_options *options = &turn->options;
    turn->thinking_budget = -1;
    int64_t max = -1, top = 0;
    if (!member_whole(request, "max_tokens", -1, 0x1p53, &max, failure) ||
        !member_whole(request, "max_completion_tokens", -1, 0x1p53, &max, failure) ||
        !member_whole(request, "thinking_budget_tokens", -1, 0x1p53, &turn->thinking_budget, failure) ||
        !member_whole(request, "n_indent", 0, INT32_MAX, &turn->min_indent, failure) ||
        !member_whole(request, "t_max_predict_ms", -1, 0x1p53, &turn->max_decode_ms, failure) ||
        !member_whole(request, "top_logprobs", 0, MAX_TOP_LOGPROBS, &top, failure) ||
        !member_flag(request, "", "logprobs", &options->logprobs, failure) ||
        !member_flag(request, "", "ignore_eos", &options->ignore_eos, failure))
        return false;
    options->max_tokens = max < 0 ? 0 : max > INT32_MAX ? INT32_MAX : max ? (uint32_t)max : 1;
    turn->prompt_only = !max;
    options->top_logprobs = (uint32_t)top;
    options->logprobs = options->logprobs || top;
    return true;
}

static bool read_biases(struct chat_turn *turn, struct chat_failure *failure) {
    struct json_object *biases;
    if (!member_get(turn->request, "", "logit_bias", json_type_object, &biases, failure)) return false;
    if (!biases) return true;
    json_object_object_foreach(biases, key, value) {
        size_t digits = strspn(key, "0123456789");
        if (!digits || digits > 9 || key[digits])
            return refuse(failure, "logit_bias", "logit_bias has the key \"%.40s\"; each must be a token's id", key);
        int32_t id = (int32_t)strtol(key, NULL, 10);
        float bias = (float)json_object_get_double(value);
        if (!check_type(value, json_path_member("logit_bias", key).text, json_type_double, failure)) return false;
        if (!(fabsf(bias) <= 100))
            return refuse(failure, "logit_bias", "logit_bias.%s is %g, and must be from -100 to 100", key, bias);
        if (!array_append(&turn->bias_ids, &id, 1, sizeof id, &failure->error) ||
            !array_append(&turn->biases, &bias, 1, sizeof bias, &failure->error))
            return lack_memory(failure);
    }
    turn->options.bias_count = turn->biases.count;
    turn->options.bias_ids = turn->bias_ids.items;
    turn->options.biases = turn->biases.items;
    return true;
}

static bool read_stops(struct chat_turn *turn, struct chat_failure *failure) {
    struct json_object *stop = json_object_object_get(turn->request, "stop");
    bool list = json_object_is_type(stop, json_type_array);
    size_t count = list ? json_count(stop) : stop != NULL;
    if (count > MAX_STOP_STRINGS)
        return refuse(failure, "stop", "stop has %zu strings, and the most is %d", count, MAX_STOP_STRINGS);
    for (size_t i = 0; i < count; i++) {
        struct json_object *item = list ? json_object_array_get_idx(stop, i) : stop;
        if (!json_object_is_type(item, json_type_string))
            return refuse(failure, "stop", "stop must be a string, or a list of strings");
        if (json_text(item).length > MAX_STOP_STRING_LENGTH)
            return refuse(failure, "stop", "a stop string has %zu bytes, and the most is %d", json_text(item).length,
                          MAX_STOP_STRING_LENGTH);
        turn->stops[turn->stop_count++] = json_text(item);
    }
    return true;
}

static bool read_format(struct chat_turn *turn, struct chat_failure *failure) {
    const char *place = "response_format";
    struct json_object *format, *type;
    if (!member_get(turn->request, "", place, json_type_object, &format, failure)) return false;
    if (!format) return true;
    if (!member_need(format, place, "type", json_type_string, &type, failure)) return false;
    if (span_is(json_text(type), "text")) return true;
    turn->json_content = true;
    if (span_is(json_text(type), "json_object"))
        return member_get(format, place, "schema", json_type_object, &turn->schema, failure);
    if (!span_is(json_text(type), "json_schema"))
        return refuse(failure, "response_format.type",
                      "response_format.type is \"%.40s\", and must be text, json_object or json_schema",
                      json_text(type).bytes);
    return member_need(format, place, "json_schema", json_type_object, &format, failure) &&
           member_need(format, "response_format.json_schema", "schema", json_type_object, &turn->schema, failure);
}

static bool gather_ends(struct chat_turn *turn, const Kmoe__Model *model, struct error *error) {
    size_t own = turn->input == CHAT_PROMPT ? 0 : (size_t)turn->model->turn_end_count;
    for (size_t i = 0; i < model->n_eos_ids + own; i++) {
        int32_t id = i < own ? turn->model->turn_ends[i] : model->eos_ids[i - own];
        if ((uint32_t)id < model->vocabulary && !array_append(&turn->end_ids, &id, 1, sizeof id, error)) return false;
    }
    return true;
}

bool settings_read(struct chat_turn *turn, const Kmoe__Model *model, struct chat_failure *failure) {
    turn->options.size = sizeof turn->options;
    return read_sampling(turn->request, model->sampling, &turn->options, failure) && read_amounts(turn, failure) &&
           read_biases(turn, failure) && read_stops(turn, failure) && read_format(turn, failure) &&
           (gather_ends(turn, model, &failure->error) || lack_memory(failure));
}
