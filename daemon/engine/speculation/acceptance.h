/* How often a drafter's drafts are right. */
#pragma once

#include <stdbool.h>

enum { CONFIDENCE_CLASSES = 8 };

/* Each rate is of drafts that follow right ones. */
struct draft_acceptance {
    float by_depth[2];                       /* of first drafts, and of later ones: known before they are made */
    float by_confidence[CONFIDENCE_CLASSES]; /* by the drafter's own estimate, from 0 to 1 */
};

struct draft_acceptance acceptance_initial(void);

/* The rates follow about the last `memory` drafts. */
void acceptance_record(struct draft_acceptance *acceptance, int depth, float confidence, bool hit, float memory);

float acceptance_by_confidence(const struct draft_acceptance *acceptance, float confidence);
