/* Replies as ZeroMQ messages. Each function initialises `message`, and returns false for lack of memory. */
#pragma once

#include <zmq.h>

#include "daemon/server/daemon_status.h"
#include "proto/kmoe.pb-c.h"

/* Sets the version, the id and `last` of a reply that has its body. */
bool reply_pack(Kmoe__Reply *reply, uint64_t id, bool last, zmq_msg_t *message);

/* Whether the daemon is about to exit, and why: it has failed, or has had SIGINT, or SIGTERM. */
enum departure { DEPARTURE_NONE, DEPARTURE_FAILED, DEPARTURE_STOPPED, DEPARTURE_SIGNALLED };

bool reply_error(uint64_t id, Kmoe__Error__Code code, const char *text, enum departure departure, zmq_msg_t *message);
bool reply_cancelled(uint64_t id, bool found, zmq_msg_t *message);
bool reply_guided(uint64_t id, bool found, zmq_msg_t *message);
bool reply_progress(uint64_t id, const struct job *job, zmq_msg_t *message);
bool reply_report(uint64_t id, const struct job *job, const struct report *report, zmq_msg_t *message);
