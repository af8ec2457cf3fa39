/* Messages between rank 0 and each other rank, and a thread that notices when one of them is gone. Each peer has one
 * send and one receive under way at a time. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

#include "daemon/cluster/launch.h"
#include "proto/support/error.h"

enum { LINK_MAX_BYTES = INT32_MAX, LINK_NAME_BYTES = 64 };

struct link;

/* A peer that says nothing for `timeout` seconds is lost. Call it before this thread is pinned. NULL on failure. */
struct link *link_open(struct launch launch, double timeout, struct error *error);

/* Once, when a peer leaves or is lost, `on_end` is called on some thread, and may not use the link. `failure` is NULL
 * if rank 0 has stopped in good order. */
void link_watch(struct link *link, void (*on_end)(void *context, const char *failure), void *context);

/* For a signal to stop. mpirun sends one a second after a rank has died, and leaves only another second. So a peer that
 * has been silent for about that long is lost now. */
void link_suspect(struct link *link);

/* False if the link has ended in a failure. */
bool link_check(struct link *link, struct error *error);

/* Tells the peers, with this rank's `failure` or NULL, and frees the link. The buffers of all transfers last until
 * then. False if a peer had failed or did not answer, and `failure` is NULL. */
bool link_close(struct link *link, const char *failure, struct error *error);

void link_send(struct link *link, int rank, const void *bytes, int64_t size);
void link_receive(struct link *link, int rank, void *bytes, int64_t max);

/* Waits for both, and returns the size of the last message that was received. It is -1 if the link ends first,
 * `abandon` is set, or `seconds` pass. A long wait sleeps. */
int64_t link_wait(struct link *link, int rank, const atomic_bool *abandon, double seconds);

struct peer_name {
    char text[LINK_NAME_BYTES + 32];
};

/* Its host's name; and as in "rank 1 (gamma)". Any thread may call them. */
struct peer_name link_host(struct link *link, int rank);
struct peer_name link_title(struct link *link, int rank);
