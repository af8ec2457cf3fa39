/* From a request's line and headers to what will answer it. */
#pragma once

#include "client/gateway/guard.h"
#include "client/gateway/order.h"
#include "client/gateway/page/page.h"

enum action {
    ACTION_GENERATE,
    ACTION_COUNT,    /* the prompt's tokens */
    ACTION_TEMPLATE, /* the prompt's text */
    ACTION_TOKENIZE,
    ACTION_DETOKENIZE, /* the last that takes a body */
    ACTION_PROPERTIES,
    ACTION_MODELS,
    ACTION_MODEL,
    ACTION_HEALTH,
    ACTION_METRICS,
    ACTION_STATUS,
    ACTION_PAGE,
    ACTION_PREFLIGHT,
};

struct route {
    const char *path; /* a final * stands for any rest */
    enum action action;
    enum api api; /* up to ACTION_TEMPLATE */
};

/* The last one is for all other paths: the page's files, and those that do not exist. */
enum { ROUTE_COUNT = 17 };
extern const struct route routes[ROUTE_COUNT];

struct admission {
    const struct route *route;
    enum action action;
    const struct page_file *file; /* with ACTION_PAGE */
    enum error_form form;
    const char *methods; /* those that the route takes, as Allow lists them */
    struct client_identity identity;
    bool foreign; /* as guard_origin sets it */
};

static inline bool action_takes_body(enum action action) {
    return action <= ACTION_DETOKENIZE;
}

/* Fills in `admission` whether or not the request is admitted. */
bool route_admit(const struct guard *guard, const struct request_head *head, struct admission *admission,
                 struct fault *fault);
