/* Which GPUs a plan may use, and how much of each. */
#pragma once

#include "daemon/placement/planner.h"

/* Sets problem.gpus and problem.gpu. With `simulate`, --gpus and --vram may describe GPUs that are not there. */
bool gpus_choose(const struct placement_request *request, bool simulate, struct problem *problem, struct error *error);
