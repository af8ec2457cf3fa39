/* Why a request fails, and how each API says so. */
#include "client/gateway/fault.h"

void fault_from_result(struct fault *fault, enum kmoe_result result, const char *message) {
    static const struct {
        int status;
        const char *code;
    } results[] = {
        [KMOE_FAILED] = {500, "server_error"},
        [KMOE_NO_DAEMON] = {503, "no_daemon"},
        [KMOE_LOST] = {503, "daemon_lost"},
        [KMOE_NOT_READY] = {503, "model_loading"},
        [KMOE_BUSY] = {429, "rate_limit_exceeded"},
        [KMOE_INVALID_ARGUMENT] = {400, "invalid_value"},
        [KMOE_CONTEXT_EXCEEDED] = {400, "context_length_exceeded"},
        [KMOE_UNSUPPORTED] = {400, "unsupported_value"},
        /* A client that has left reads no answer, so whoever reads this one was cancelled by a stop. */
        [KMOE_CANCELLED] = {503, "gateway_stopping"},
        [KMOE_DEADLINE_EXCEEDED] = {504, "timeout"},
        [KMOE_CRASHED] = {500, CRASHED_CODE},
    };
    if (result == KMOE_OK || result >= sizeof results / sizeof *results) result = KMOE_FAILED;
    fault->status = results[result].status;
    fault->code = results[result].code;
    error_set(&fault->error, "%s", result == KMOE_CANCELLED ? "the gateway is stopping; try again later" : message);
}

static const char *error_type(int status, enum error_form form) {
    static const struct {
        int status;
        const char *type[2]; /* by form */
    } types[] = {
        {401, {"authentication_error", "authentication_error"}},
        {403, {"permission_error", "permission_error"}},
        {404, {"invalid_request_error", "not_found_error"}},
        {413, {"invalid_request_error", "request_too_large"}},
        {429, {"rate_limit_error", "rate_limit_error"}},
        {500, {"server_error", "api_error"}},
        {503, {"server_error", "overloaded_error"}},
        {504, {"server_error", "timeout_error"}},
    };
    for (size_t i = 0; i < sizeof types / sizeof *types; i++)
        if (types[i].status == status) return types[i].type[form];
    return "invalid_request_error";
}

struct json_object *fault_json(const struct fault *fault, enum error_form form) {
    struct json_object *error =
        OBJECT("message", json_string(fault->error.message), "type", json_string(error_type(fault->status, form)),
               "param", *fault->parameter ? json_string(fault->parameter) : NOTHING, "code", json_string(fault->code));
    return form == FORM_ANTHROPIC ? OBJECT("type", json_string("error"), "error", error) : OBJECT("error", error);
}
