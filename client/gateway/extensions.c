/* Members that other servers add to the APIs. Each that could change a reply is honoured here, or refused by name. */
#include "client/gateway/field.h"
#include "client/gateway/order.h"

#define USE_FORMAT "use response_format with a JSON schema"
#define USE_SAMPLERS "use temperature, top_k, top_p, min_p and the penalties"
#define USE_BIAS "use logit_bias"
#define USE_LOGPROBS "use logprobs and top_logprobs"
#define USE_TOKENIZE "use /tokenize"
#define USE_DIALECT "the chat template decides how reasoning is marked, so remove it"
#define MERGE_ADAPTER "merge the adapter into the model"
#define TEXT_ONLY "the model reads and writes only text"
#define PLAIN_REPLY "replies have neither control tokens nor their stop string, so remove it"

/* A member that only tunes one of these, as mirostat_tau does, changes nothing by itself. */
static const struct extension {
    const char *name, *remedy;
    const char *neutral; /* a JSON list of the values that change nothing, beside "", [] and {}; NULL for 0 and false */
} refused[] = {
    /* llama-server */
    {"grammar", USE_FORMAT, NULL},
    {"json_schema", USE_FORMAT, NULL},
    {"mirostat", USE_SAMPLERS, NULL},
    {"typical_p", USE_SAMPLERS, "[1]"},
    {"tfs_z", USE_SAMPLERS, "[1]"},
    {"top_n_sigma", USE_SAMPLERS, "[-1, 0]"},
    {"adaptive_target", USE_SAMPLERS, "[-1]"},
    {"dry_multiplier", USE_SAMPLERS, NULL},
    {"xtc_probability", USE_SAMPLERS, NULL},
    {"dynatemp_range", USE_SAMPLERS, NULL},
    {"min_keep", USE_SAMPLERS, "[0, 1]"},
    {"lora", MERGE_ADAPTER, NULL},
    {"n_probs", USE_LOGPROBS, NULL},
    {"post_sampling_probs", "log-probabilities are the model's own, so remove it", NULL},
    {"return_tokens", USE_TOKENIZE, NULL},
    {"preserved_tokens", PLAIN_REPLY, NULL},
    {"reasoning_format", "reasoning always comes apart from the content, so remove it", "[\"auto\", \"deepseek\"]"},
    {"reasoning_control", "use thinking_budget_tokens", NULL},
    {"reasoning_budget_message", USE_DIALECT, NULL},
    {"reasoning_budget_start_tag", USE_DIALECT, NULL},
    {"reasoning_budget_end_tag", USE_DIALECT, NULL},
    {"reasoning_budget_end_tags", USE_DIALECT, NULL},
    /* vLLM */
    {"guided_json", USE_FORMAT, NULL},
    {"guided_regex", USE_FORMAT, NULL},
    {"guided_choice", USE_FORMAT, NULL},
    {"guided_grammar", USE_FORMAT, NULL},
    {"guided_whitespace_pattern", USE_FORMAT, NULL},
    {"structured_outputs", USE_FORMAT, NULL},
    {"structural_tag", USE_FORMAT, NULL},
    {"use_beam_search", "use n", NULL},
    {"min_tokens", "use ignore_eos with max_tokens", NULL},
    {"stop_token_ids", "use stop", NULL},
    {"bad_words", USE_BIAS, NULL},
    {"allowed_token_ids", USE_BIAS, NULL},
    {"logits_processors", USE_BIAS, NULL},
    {"repetition_detection", "use max_tokens", NULL},
    {"vllm_xargs", "remove it", NULL},
    {"chat_template", "start the gateway with --chat-template", NULL},
    {"include_stop_str_in_output", PLAIN_REPLY, NULL},
    {"skip_special_tokens", PLAIN_REPLY, "[true]"},
    {"truncate_prompt_tokens", "use \"truncation\": \"auto\", or shorten the prompt", "[]"},
    {"prompt_logprobs", "use /v1/completions with echo and logprobs", "[]"},
    {"logprob_token_ids", USE_LOGPROBS, NULL},
    {"return_tokens_as_token_ids", USE_TOKENIZE, NULL},
    {"return_token_ids", USE_TOKENIZE, NULL},
    {"prompt_embeds", TEXT_ONLY, NULL},
    /* SGLang */
    {"regex", USE_FORMAT, NULL},
    {"ebnf", USE_FORMAT, NULL},
    {"stop_regex", "use stop", NULL},
    {"no_stop_trim", PLAIN_REPLY, NULL},
    {"min_new_tokens", "use ignore_eos with max_tokens", NULL},
    {"lora_path", MERGE_ADAPTER, NULL},
    {"custom_logit_processor", USE_BIAS, NULL},
    {"custom_params", "use thinking_budget_tokens or logit_bias", NULL},
    {"separate_reasoning", "reasoning always comes apart from the content, so remove it", "[true]"},
    {"session_params", "nothing is stored here, so send the whole conversation", NULL},
    {"input_ids", "use /v1/completions with token ids", NULL},
    {"return_hidden_states", TEXT_ONLY, NULL},
    {"return_routed_experts", "use /status?experts=1", NULL},
    /* OpenRouter */
    {"top_a", USE_SAMPLERS, NULL},
};

/* These hold only where a penalty is on, which here always counts the whole sequence. */
static const struct extension penalty_window = {"repeat_last_n", "the penalties have no window, so remove it", "[-1]"};

static bool is_neutral(struct json_object *value, const char *listed) {
    if (!value || (json_object_is_type(value, json_type_string) && !json_text(value).length)) return true;
    if (json_object_is_type(value, json_type_object)) return !json_object_object_length(value);
    if (json_object_is_type(value, json_type_array)) return !json_count(value);
    struct json_object *list;
    if (!json_read(span_of(listed ? listed : "[0, false]"), &list, NULL)) return false;
    bool found = false;
    for (size_t i = 0; !found && i < json_count(list); i++) {
        struct json_object *each = json_object_array_get_idx(list, i);
        found = json_is_number(each) && json_is_number(value)
                    ? json_object_get_double(each) == json_object_get_double(value)
                    : json_object_equal(each, value);
    }
    json_object_put(list);
    return found;
}

static bool check_neutral(const struct json_field *body, const struct extension *extension, struct fault *fault) {
    struct json_field field = field_member(body, extension->name);
    if (is_neutral(field.value, extension->neutral)) return true;
    field_blame(&field, fault, "unsupported_parameter", "is not supported; %s", extension->remedy);
    return false;
}

static bool lists(struct json_object *list, const char *word) {
    for (size_t i = 0; i < json_count(list); i++)
        if (json_says(json_object_array_get_idx(list, i), word)) return true;
    return false;
}

/* llama-server's list of the samplers that apply. Their order is the daemon's. */
static bool read_samplers(struct order *order, const struct json_field *body, struct fault *fault) {
    static const struct {
        const char *sampler, *member;
        int off;
    } members[] = {{"top_k", "top_k", 0},
                   {"top_p", "top_p", 1},
                   {"min_p", "min_p", 0},
                   {"temperature", "temperature", 1},
                   {"penalties", "repetition_penalty", 1},
                   {"penalties", "presence_penalty", 0},
                   {"penalties", "frequency_penalty", 0}};
    struct json_field samplers = field_member(body, "samplers");
    if (!field_allow(&samplers, json_type_array, fault)) return false;
    for (size_t i = 0; json_count(samplers.value) && i < sizeof members / sizeof *members; i++)
        if (!lists(samplers.value, members[i].sampler))
            EXTEND(order->request, members[i].member, WHOLE(members[i].off));
    bool penalized = !is_neutral(json_member(order->request, "repetition_penalty"), "[1]") ||
                     !is_neutral(json_member(order->request, "presence_penalty"), NULL) ||
                     !is_neutral(json_member(order->request, "frequency_penalty"), NULL);
    return !penalized || check_neutral(body, &penalty_window, fault);
}

bool read_extensions(struct order *order, enum api api, struct fault *fault) {
    const struct json_field body = {.value = order->body};
    for (size_t i = 0; i < sizeof refused / sizeof *refused; i++)
        if (!check_neutral(&body, &refused[i], fault)) return false;
    /* A plain prompt always gets the model's BOS, and a chat only what its template writes. */
    const struct extension special = {"add_special_tokens", "send token ids to /v1/completions",
                                      api_takes_prompts(api) ? "[true]" : NULL};
    bool cached = true;
    if (!check_neutral(&body, &special, fault) || !field_flag(&body, "cache_prompt", &cached, fault)) return false;
    order->uncached = !cached;
    order_carry(order, "n_indent", "n_indent");
    order_carry(order, "t_max_predict_ms", "t_max_predict_ms");
    return read_samplers(order, &body, fault) && (api_takes_prompts(api) || read_thinking_names(order, api, fault));
}
