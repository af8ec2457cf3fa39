/* Which processor each worker thread runs on, and which shard it serves. */
#pragma once

struct worker_place {
    int cpu; /* as the operating system numbers it; -1 leaves the thread unpinned */
    /* With at least as many workers as shards, every shard has one, on its node. With fewer, worker w has shard w, and
     * also serves shards w + count, w + 2 * count and so on. */
    int shard;
};

struct workers {
    int count;
    struct worker_place *place; /* [count] */
    int crowded;                /* nonzero if there are more workers than processors or quota: they must not spin */
    int spare;                  /* processors, within the quota, that they leave for other threads */
};

void workers_free(struct workers *workers);
