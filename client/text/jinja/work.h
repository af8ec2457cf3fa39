/* One compilation or rendering: its memory, its limits, and the way out when it fails. */
#pragma once

#include <setjmp.h>

#include "client/text/jinja/jinja.h"

struct work_block;

/* Nothing is freed before the end, so a failure can jump straight to `escape`. */
struct work {
    struct work_block *blocks;
    size_t memory, max_memory;
    size_t steps, max_steps;
    size_t max_text; /* bytes in one string, or in the output */
    int depth, max_depth;
    int line;
    bool lenient; /* as jinja_render_leniently says */
    struct error *error;
    jmp_buf escape; /* setjmp gives an enum jinja_result */
};

/* Puts the line before the message. */
_Noreturn void work_fail(struct work *work, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Zeroed. */
void *work_allocate(struct work *work, size_t count, size_t size);
void work_free(struct work_block *blocks);

#define NEW(work, type, ...) ((type *)memcpy(work_allocate(work, 1, sizeof(type)), &(type){__VA_ARGS__}, sizeof(type)))

static inline void work_spend(struct work *work, size_t steps) {
    if ((work->steps += steps) > work->max_steps)
        work_fail(work, "the template takes more than %zu steps", work->max_steps);
}

/* For a pass over so many bytes. */
static inline void work_scan(struct work *work, size_t bytes) {
    work_spend(work, 1 + bytes / 16);
}

/* Around each call that may recur. */
static inline void work_enter(struct work *work) {
    work_spend(work, 1);
    if (++work->depth > work->max_depth) work_fail(work, "the template nests more than %d deep", work->max_depth);
}

static inline void work_leave(struct work *work) {
    work->depth--;
}
