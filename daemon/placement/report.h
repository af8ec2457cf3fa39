/* A plan for people and for programs. */
#pragma once

#include "daemon/placement/planner.h"

/* A few lines in the log. */
void report_log(const struct problem *problem, const struct plan *plan);

void report_table(const struct problem *problem, const struct plan *plan, FILE *out);

/* `refusal` is NULL if the plan fits. */
bool report_json(const struct problem *problem, const struct plan *plan, const char *refusal, FILE *out,
                 struct error *error);

/* "cpu", "gpu0", "gpu1" and so on. */
const char *report_device_name(int device);
