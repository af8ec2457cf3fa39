/* The limits that control groups, version 1 or 2, put on this process. */
#pragma once

#include <stdint.h>

struct cgroup_limits {
    int64_t memory_available; /* the tightest limit less what is in use and cannot be reclaimed; INT64_MAX for none */
    int64_t memory_limit;     /* that limit */
    double processors;        /* the CPU quota; INFINITY for none */
};

/* `root` goes before /proc and /sys: "" but in tests. What cannot be read is no limit. */
struct cgroup_limits cgroup_read_limits(const char *root);
