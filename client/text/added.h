/* Finds the tokens that are cut out of a text as a whole, such as <|im_end|>. */
#pragma once

#include "client/text/span.h"
#include "proto/kmoe.pb-c.h"

/* Starts out zero. */
struct added_set {
    struct array entries; /* in the order of their contents, once sorted */
    bool starts[256];     /* some content starts with this byte */
};

/* Copies `content`, which is not empty, and borrows `token`. */
bool added_insert(struct added_set *set, const Kmoe__AddedToken *token, struct span content, bool control,
                  struct error *error);
void added_make_control(struct added_set *set, const Kmoe__AddedToken *token);
void added_sort(struct added_set *set);
void added_free(struct added_set *set);

struct added_match {
    int32_t id;        /* -1 if there is none, and then both offsets are the text's length */
    size_t start, end; /* with the white space that the token takes in */
};

/* The leftmost token at or after `from`, and there the longest. `trusted` is NULL, or a flag for each byte of the text,
 * and a token must then lie where they are set. */
struct added_match added_find(const struct added_set *set, struct span text, size_t from, bool with_control,
                              const uint8_t *trusted);
