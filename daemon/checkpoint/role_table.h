/* What follows from a weight's role, whatever the family. */
#pragma once

#include <stdbool.h>

#include "daemon/checkpoint/roles.h"

/* The parts of a model that move between devices as one. 0 is left for a role that the table lacks. */
enum part { PART_EMBEDDING = 1, PART_HEAD, PART_ATTENTION, PART_FEED_FORWARD, PART_EXPERTS };

enum role_flag {
    ROLE_STAYS_F32 = 1,      /* the matrix makes choices, where a rounded weight would cost the most */
    ROLE_UNSHARDED = 2,      /* on the CPU, the first shard has all of the matrix */
    ROLE_MAY_BE_CENTRED = 4, /* a norm whose weights some families store less 1 */
    ROLE_DENSE_MLP = 8,      /* a matrix of a dense layer's MLP, or of the shared expert */
    ROLE_LOW_RANK_GATE = 16, /* a matrix of gated residual streams */
    ROLE_TAP = 32,           /* a drafter's weight that runs in the target's pass */
};

extern const struct role_attributes {
    enum part part;
    unsigned flags;
} role_table[ROLE_COUNT];

static inline enum part role_part(enum role role) {
    return role_table[role].part;
}

static inline bool role_has(enum role role, enum role_flag flag) {
    return role_table[role].flags & flag;
}
