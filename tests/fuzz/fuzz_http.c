/* An HTTP request, from its head to a prompt and a grammar. The members of struct request_head come one on a line,
 * where an empty one is absent, and then the body. The linker puts the two __wrap_ functions in the daemon's place. */
#include "client/gateway/route.h"
#include "client/lib/connection.h"
#include "tests/fuzz/bytes.h"
#include "tests/fuzz/trials.h"

static const char TEMPLATE[] =
    "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role + m.content }}<think>"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}{% endfor %}{% endfor %}";

/* NOLINTBEGIN(bugprone-reserved-identifier) */
enum kmoe_result __wrap_connection_status(struct kmoe *client, const Kmoe__Status **status);
enum kmoe_result __wrap_kmoe_tokenizer_open(struct kmoe *client, struct kmoe_tokenizer **tokenizer);

enum kmoe_result __wrap_connection_status(struct kmoe *client, const Kmoe__Status **status) {
    static Kmoe__Model model = KMOE__MODEL__INIT;
    static Kmoe__Status ready = KMOE__STATUS__INIT;
    static Kmoe__Reply reply = KMOE__REPLY__INIT;
    model.vocabulary = BYTES;
    ready.model = &model;
    *status = reply.status = &ready;
    client->status_reply = &reply;
    return KMOE_OK;
}

enum kmoe_result __wrap_kmoe_tokenizer_open(struct kmoe *client, struct kmoe_tokenizer **tokenizer) {
    (void)client;
    *tokenizer = byte_tokenizer(TEMPLATE);
    return KMOE_OK;
}
/* NOLINTEND(bugprone-reserved-identifier) */

static bool prepare(struct order *order, struct fault *fault) {
    static struct kmoe client;
    static struct chat *chat;
    if (!chat) chat = chat_open(NULL, &fault->error);
    if (order->prompts) EXTEND(order->request, "prompt", SHARED(json_object_array_get_idx(order->prompts, 0)));
    struct chat_failure failure = {0};
    struct chat_turn *turn =
        chat_prepare(chat, &client, order->request, order->prompts ? CHAT_PROMPT : CHAT_MESSAGES, &failure);
    bool ok = turn != NULL;
    if (!ok) order_explain(order, &failure, fault);
    chat_turn_free(turn);
    return ok;
}

static void check_refusal(const struct fault *fault, enum error_form form) {
    struct json_object *body = fault_json(fault, form);
    struct span text = span_of(json_object_to_json_string(body));
    require(fault->status >= 400 && *fault->error.message && utf8_valid_length(text) == text.length);
    json_object_put(body);
}

static bool grant_nothing(struct memory_account *account) {
    (void)account;
    return false;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static struct guard guard = {.max_body_bytes = 1 << 20};
    struct fault fault = {0};
    if (!guard.keys.count) require(guard_add_key(&guard, span_of("key"), &fault.error));
    char *copy = strndup((const char *)data, size), *rest = copy;
    struct request_head head;
    const char **members[] = {&head.method,           &head.path,    &head.host,           &head.origin,
                              &head.authorization,    &head.api_key, &head.content_length, &head.content_encoding,
                              &head.anthropic_version};
    for (size_t i = 0; i < COUNT_OF(members); i++) {
        const char *line = strsep(&rest, "\n");
        *members[i] = line && *line ? line : NULL;
    }
    struct admission admission;
    struct order order = {0};
    if (rest && head.method && head.path) {
        struct span body = span_slice((struct span){(const char *)data, size}, (size_t)(rest - copy), size);
        bool ok = route_admit(&guard, &head, &admission, &fault);
        if (ok && action_takes_body(admission.action)) {
            require(head.authorization || head.api_key);
            /* Every other input runs out of memory somewhere. */
            struct memory_account account = {.granted = size % 2 ? SIZE_MAX : size * (size % 512),
                                             .grant = grant_nothing};
            memory_account_swap(&account);
            ok = order_read(&order, admission.route->api, admission.action == ACTION_COUNT, body, &fault) &&
                 prepare(&order, &fault);
            memory_account_swap(NULL);
        }
        if (!ok) check_refusal(&fault, admission.form);
    }
    order_free(&order);
    free(copy);
    return 0;
}
