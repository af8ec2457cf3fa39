/* A plan for people and for programs. */
#pragma once

#include "daemon/placement/planner.h"

/* A few lines in the log. */
void report_log(const struct problem *problem, const struct plan *plan);

void report_table(const struct problem *problem, const struct plan *plan, FILE *out);

/* For a plan that fits. */
void report_estimates(const struct problem *problem, const struct plan *plan, FILE *out);

/* `refusal` is NULL if the plan fits. */
bool report_json(const struct problem *problem, const struct plan *plan, const char *refusal, FILE *out,
                 struct error *error);

/* "cpu", "gpu0", "gpu1" and so on. */
const char *report_device_name(int device);

struct place_name {
    char text[16];
};

/* "disk", or as in "host1". */
struct place_name report_holder_name(int holder);
/* An expert's device, or its holder if that is not the store. */
struct place_name report_expert_place(const struct plan *plan, const struct description *description, int layer,
                                      int expert);
