/* kmoed --profile: one prompt and a short reply, with the time of each operation. */
#pragma once

#include <stdio.h>

#include "daemon/model/model.h"

struct profile {
    struct model *model;
    const struct description *description;
    const struct plan *plan;
    const struct cpu_kernels *kernels;
    int threads, prompt_tokens;
};

bool profile_print(const struct profile *profile, FILE *out, struct error *error);
