/* Running means of a drafter's hits. They start high, so that it is tried. */
#include "daemon/engine/speculation/acceptance.h"

#include <math.h>

static int class_of(float confidence) {
    return (int)fminf(fmaxf(confidence * CONFIDENCE_CLASSES, 0), CONFIDENCE_CLASSES - 1);
}

struct draft_acceptance acceptance_initial(void) {
    struct draft_acceptance acceptance = {.by_depth = {0.75F, 0.6F}};
    for (int i = 0; i < CONFIDENCE_CLASSES; i++)
        acceptance.by_confidence[i] = 0.3F + 0.65F * (float)i / (CONFIDENCE_CLASSES - 1);
    return acceptance;
}

void acceptance_record(struct draft_acceptance *acceptance, int depth, float confidence, bool hit, float memory) {
    float *by_depth = &acceptance->by_depth[depth > 0], *by_class = &acceptance->by_confidence[class_of(confidence)];
    *by_depth += ((float)hit - *by_depth) / memory;
    *by_class += ((float)hit - *by_class) / memory;
}

float acceptance_by_confidence(const struct draft_acceptance *acceptance, float confidence) {
    return acceptance->by_confidence[class_of(confidence)];
}
