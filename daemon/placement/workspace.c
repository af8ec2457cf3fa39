#include "daemon/placement/workspace.h"
int64_t workspace_host_bytes(const struct description *d, const struct capacity *c, int shards, int threads, int gpus) {
    return (int64_t)c->chunk * d->hidden * 4 * (24 + shards + gpus) + (int64_t)threads * (1 << 20) + d->vocabulary * 256;
}
int64_t workspace_gpu_bytes(const struct description *d, const struct capacity *c) {
    return (int64_t)c->chunk * d->hidden * 4 * 24 + d->vocabulary * 256;
}
