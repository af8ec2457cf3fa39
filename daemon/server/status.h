/* The Status and Model replies. They work as those of replies.h do. */
#pragma once

#include "daemon/server/replies.h"

bool reply_status(uint64_t id, const struct daemon_status *info, double uptime, bool with_counts, zmq_msg_t *message);

/* The vocabulary must be known. */
bool reply_description(uint64_t id, const struct daemon_status *info, const char *known_hash, zmq_msg_t *message);
