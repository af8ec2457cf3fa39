/* A tokenizer's normalizers or pre-tokenizers: steps that change a text and cut it into parts. */
#pragma once

#include "client/text/span.h"
#include "proto/kmoe.pb-c.h"

struct steps {
    size_t count;
    Kmoe__TextStep **list;     /* borrowed */
    struct pattern **patterns; /* for each step, or NULL */
};

/* The caller frees `steps`, even on failure. */
bool steps_compile(struct steps *steps, Kmoe__TextStep **list, size_t count, struct error *error);
void steps_free(struct steps *steps);

/* `first` is set for a part at the very start of the text. No part is empty. */
typedef bool part_handler(void *context, struct span part, bool first);

/* What the runs over one text share. */
struct steps_work {
    void *context;
    size_t
        allowance; /* bytes that steps may still write: a tokenizer is untrusted, and could double a text each step */
    struct error *error;
    struct pattern_scratch *scratch;
};

struct steps_work steps_work_for(size_t text_length, void *context, struct error *error);
void steps_work_free(struct steps_work *work);

/* Hands each resulting part of `text` to `handle`, in order. */
bool steps_run(const struct steps *steps, struct span text, bool first, part_handler *handle, struct steps_work *work);
