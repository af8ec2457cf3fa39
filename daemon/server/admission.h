/* Which connections are accepted, so that they never take the process's last descriptors. There is one per process. */
#pragma once

#include <stdbool.h>

/* Raises the limit on open files. Connections may take half of it, until admission_set_ready. */
void admission_start(void);

/* Applies to a ZeroMQ endpoint, as it was bound. */
void admission_guard(const char *endpoint, bool needs_keys);

/* The daemon has opened all that it keeps open. */
void admission_set_ready(void);

/* A request has come on this connection, which from now on is not closed to make room. */
void admission_note_request(int descriptor);
