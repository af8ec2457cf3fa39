/* From a request's line and headers to what will answer it. */
#include "client/gateway/route.h"

#include <strings.h>

const struct route routes[ROUTE_COUNT] = {
    {"/v1/chat/completions", ACTION_GENERATE, API_CHAT},
    {"/v1/completions", ACTION_GENERATE, API_COMPLETIONS},
    {"/v1/responses", ACTION_GENERATE, API_RESPONSES},
    {"/v1/responses/input_tokens", ACTION_COUNT, API_RESPONSES},
    {"/v1/messages", ACTION_GENERATE, API_MESSAGES},
    {"/v1/messages/count_tokens", ACTION_COUNT, API_MESSAGES},
    {"/infill", ACTION_GENERATE, API_INFILL},
    {"/apply-template", ACTION_TEMPLATE, API_CHAT},
    {.path = "/tokenize", ACTION_TOKENIZE},
    {.path = "/detokenize", ACTION_DETOKENIZE},
    {.path = "/props", ACTION_PROPERTIES},
    {.path = "/v1/models", ACTION_MODELS},
    {.path = "/v1/models/*", ACTION_MODEL},
    {.path = "/health", ACTION_HEALTH},
    {.path = "/metrics", ACTION_METRICS},
    {.path = "/status", ACTION_STATUS},
    {.path = "*", ACTION_PAGE},
};

static bool starts_with(const char *text, const char *start) {
    return !strncmp(text, start, strlen(start));
}

/* Clients disagree on whether a base URL ends in /v1, so a path may have it any number of times. */
static const char *without_version(const char *path) {
    while (starts_with(path, "/v1/") || starts_with(path, "//")) path += path[1] == '/' ? 1 : strlen("/v1");
    return path;
}

static const struct route *find_route(const char *given) {
    const char *path = without_version(given);
    for (const struct route *route = routes;; route++) {
        const char *pattern = without_version(route->path);
        size_t fixed = strcspn(pattern, "*");
        if (!strncmp(path, pattern, fixed) && (pattern[fixed] || !path[fixed])) return route;
    }
}

static bool refuse_path(const char *path, struct fault *fault) {
    if (starts_with(without_version(path), "/responses/"))
        return refuse(fault, 404, "not_found", "this gateway stores no responses; keep them in the client");
    return refuse(fault, 404, "not_found",
                  "there is nothing at %.100s; the APIs are /v1/chat/completions, /v1/completions, /v1/responses, "
                  "/v1/messages and /v1/models",
                  path);
}

static bool check_method(const struct request_head *head, const struct admission *admission, struct fault *fault) {
    bool reads = !strcmp(head->method, "GET") || !strcmp(head->method, "HEAD");
    if (action_takes_body(admission->action) ? !strcmp(head->method, "POST") : reads) return true;
    return refuse(fault, 405, "method_not_allowed", "%.100s does not take %.20s; use %s", head->path, head->method,
                  action_takes_body(admission->action) ? "POST" : "GET");
}

static bool check_announced_body(const struct guard *guard, const struct request_head *head, struct fault *fault) {
    if (head->content_encoding && strcasecmp(head->content_encoding, "identity") != 0)
        return refuse(fault, 415, "unsupported_encoding", "the body is compressed with %.20s; send it uncompressed",
                      head->content_encoding);
    return !head->content_length || guard_body(guard, strtoull(head->content_length, NULL, 10), fault);
}

bool route_admit(const struct guard *guard, const struct request_head *head, struct admission *admission,
                 struct fault *fault) {
    const struct route *route = find_route(head->path);
    bool anthropic = route->api == API_MESSAGES ||
                     (!action_takes_body(route->action) &&
                      (head->anthropic_version || starts_with(without_version(head->path), "/messages")));
    *admission = (struct admission){
        .route = route,
        .action = route->action,
        .file = route->action == ACTION_PAGE ? page_find(head->path) : NULL,
        .form = anthropic ? FORM_ANTHROPIC : FORM_OPENAI,
        .methods = action_takes_body(route->action) ? "POST, OPTIONS" : "GET, HEAD, OPTIONS",
    };
    if (!guard_host(guard, head, fault) || !guard_origin(guard, head, &admission->foreign, fault)) return false;
    /* A browser sends no key with these. */
    if (!strcmp(head->method, "OPTIONS"))
        admission->action = ACTION_PREFLIGHT;
    else if (route->action == ACTION_PAGE && !admission->file)
        return refuse_path(head->path, fault);
    else if (!check_method(head, admission, fault))
        return false;
    bool open =
        admission->action == ACTION_PREFLIGHT || admission->action == ACTION_PAGE || admission->action == ACTION_HEALTH;
    bool known = guard_key(guard, head, &admission->identity, open ? &(struct fault){0} : fault);
    return (open || known) && check_announced_body(guard, head, fault);
}
