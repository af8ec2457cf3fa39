/* Why a request fails, and how each API says so. */
#pragma once

#include "client/lib/kmoe.h"
#include "client/text/json/build.h"

enum error_form { FORM_OPENAI, FORM_ANTHROPIC };

/* Never sent, only logged and counted. The number is the one that nginx uses. */
enum { STATUS_CLIENT_LEFT = 499 };

/* Of a request that has been in two of the daemon's crashes. */
#define CRASHED_CODE "daemon_crashed"

struct fault {
    int status;         /* HTTP's; 0 while nothing is wrong */
    const char *code;   /* OpenAI's error.code, a constant */
    char parameter[96]; /* as the caller's API names it, or "" */
    struct error error;
};

/* It is false, for `return refuse(...)`. */
#define refuse(fault, http_status, error_code, ...)                                                                    \
    (error_set(&(fault)->error, __VA_ARGS__), (fault)->status = (http_status), (fault)->code = (error_code), false)
#define refuse_memory(fault) refuse(fault, 500, "server_error", "out of memory")

/* For a failure of libkmoe or of chat.h. */
void fault_from_result(struct fault *fault, enum kmoe_result result, const char *message);

struct json_object *fault_json(const struct fault *fault, enum error_form form);
