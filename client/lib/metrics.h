/* The daemon's status in Prometheus' text format. */
#pragma once

#include <stdio.h>

#include "proto/kmoe.pb-c.h"

void metrics_print(const Kmoe__Status *status, FILE *out);
