/* The white space that a reply puts between the parts of its JSON or its tags. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { SPACING_DEPTHS = 32 };

/* A run of white space: newlines, and then blanks. */
struct gap {
    uint8_t lines, blanks;
    bool known; /* the reply has shown it, or one that it follows from */
};

/* Where a reply stands. It starts as zeros. */
struct spacing_place {
    int depth;                  /* of open objects and arrays */
    uint32_t arrays, multiline; /* a bit for each of those, the innermost lowest */
    bool after_colon;           /* in a member's value */
    uint8_t last;               /* the last byte that was no white space */
    struct gap gap;             /* since that */
};

/* What it has done so far. They start as zeros. */
struct spacing_habits {
    struct gap after[256];             /* by the byte before */
    struct gap indent[SPACING_DEPTHS]; /* by depth */
    bool tabs;
};

static inline bool is_gap_byte(int byte) {
    return byte == ' ' || byte == '\n' || byte == '\t';
}

static inline bool is_closer(int byte) {
    return byte == '}' || byte == ']';
}

/* Moves on by a byte, and learns from it unless `habits` is NULL. Within free text, a byte has no meaning. */
void spacing_advance(struct spacing_place *place, struct spacing_habits *habits, uint8_t byte, bool free_text);

/* The whole gap that is likely to come before `next`, which is 0 if it is not known. */
struct gap spacing_expect(const struct spacing_place *place, const struct spacing_habits *habits, uint8_t next);
