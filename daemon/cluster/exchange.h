/* One layer's experts on other hosts. Rank 0 sends each follower the routed rows of the tokens that have experts there,
 * and gets a row of sums back for each. */
#pragma once

#include "daemon/backend/cpu/cpu.h"
#include "daemon/cluster/link.h"

struct exchange;

/* With one follower, since the start. */
struct exchange_statistics {
    uint64_t exchanges, sent_bytes, received_bytes;
    double wait_seconds; /* after rank 0's own share was done */
};

/* On either side. What these point to outlives it, and it outlives the link, which may still have its buffers. */
struct exchange *exchange_create(struct link *link, const struct expert_table *experts, struct error *error);
void exchange_destroy(struct exchange *x);

/* On rank 0, before and after the host's own share of a job. The second adds the followers' to job->out, in the order
 * of their ranks. It is false if the link has ended or `abandon` is set, and there are then no more exchanges. */
void exchange_begin(struct exchange *x, struct backend *host, const struct feed_forward *job);
bool exchange_end(struct exchange *x, struct backend *host, const struct feed_forward *job, const atomic_bool *abandon,
                  struct error *error);

/* On a follower: answers until the link ends or `abandon` is set. False for a request that makes no sense. */
bool exchange_serve(struct exchange *x, struct backend *host, const atomic_bool *abandon, struct error *error);

/* Any thread may call it. */
struct exchange_statistics exchange_statistics(const struct exchange *x, int rank);
