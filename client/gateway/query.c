/* The routes that ask about the model's text: /tokenize, /detokenize and /props. */
#include "client/gateway/monitor.h"

void query_answer(struct daemon_exchange *exchange) {
    enum action action = exchange->admission.action;
    enum chat_query_kind kind = action == ACTION_TOKENIZE     ? CHAT_TOKENIZE
                                : action == ACTION_DETOKENIZE ? CHAT_DETOKENIZE
                                                              : CHAT_PROPERTIES;
    struct chat_failure failure = {0};
    struct json_object *request =
        chat_parse(kind == CHAT_PROPERTIES ? exchange->gateway->defaults : span_of_array(&exchange->body), &failure);
    exchange_drop_body(exchange);
    struct json_object *answer =
        request ? chat_query(exchange->gateway->chat, exchange->client, kind, request, &failure) : NULL;
    json_object_put(request);
    if (answer && kind == CHAT_PROPERTIES) EXTEND(answer, "total_slots", WHOLE(exchange->gateway->max_requests));
    if (answer) {
        exchange_answer(exchange, 200, answer);
    } else if (!exchange->fault.status) { /* a refusal of memory is the cause of any other failure */
        fault_from_result(&exchange->fault, failure.result, failure.error.message);
        memcpy(exchange->fault.parameter, failure.parameter, sizeof failure.parameter);
    }
}
