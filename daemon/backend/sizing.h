/* The backends' answers to the planner. They need no GPU and no CUDA module. */
#pragma once

#include "daemon/placement/placement.h"

extern const struct backend_sizing cpu_and_cuda_sizing;
