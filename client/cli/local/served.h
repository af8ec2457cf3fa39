/* Whether a daemon's model is the one that is at a path now. */
#pragma once

#include "proto/kmoe.pb-c.h"
#include "proto/support/error.h"

/* `path` is as kmoed's --model takes it, and status->model is set. The error says what the daemon serves instead. */
bool is_served(const char *path, const Kmoe__Status *status, struct error *error);
