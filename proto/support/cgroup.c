/* Finds this process's control groups, and takes the tightest limits among them and their ancestors. */
#include "proto/support/cgroup.h"

#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "proto/support/kernel_files.h"

/* Version 1 writes "no limit" as a number near 2^63. */
static const int64_t UNLIMITED = INT64_C(1) << 62;

static void limit_memory(struct cgroup_limits *limits, int64_t limit, int64_t used, int64_t page_cache) {
    if (limit >= UNLIMITED) return;
    int64_t available = MAX(limit - MAX(used - page_cache, 0), 0);
    if (available >= limits->memory_available) return;
    limits->memory_available = available;
    limits->memory_limit = limit;
}

static void limit_processors(struct cgroup_limits *limits, int64_t quota, int64_t period) {
    if (quota > 0 && period > 0) limits->processors = fmin(limits->processors, (double)quota / (double)period);
}

static void read_version_1(const char *group, struct cgroup_limits *limits) {
    limit_memory(limits, kernel_file_number(group, "memory.limit_in_bytes", NULL, UNLIMITED),
                 kernel_file_number(group, "memory.usage_in_bytes", NULL, 0),
                 kernel_file_number(group, "memory.stat", "total_active_file", 0) +
                     kernel_file_number(group, "memory.stat", "total_inactive_file", 0));
    limit_processors(limits, kernel_file_number(group, "cpu.cfs_quota_us", NULL, 0),
                     kernel_file_number(group, "cpu.cfs_period_us", NULL, 0));
}

static void read_version_2(const char *group, struct cgroup_limits *limits) {
    /* Past memory.high a process is throttled and swapped, which ruins decoding as surely as memory.max does. */
    int64_t max = kernel_file_number(group, "memory.max", NULL, UNLIMITED);
    int64_t high = kernel_file_number(group, "memory.high", NULL, UNLIMITED);
    limit_memory(limits, MIN(max, high), kernel_file_number(group, "memory.current", NULL, 0),
                 kernel_file_number(group, "memory.stat", "active_file", 0) +
                     kernel_file_number(group, "memory.stat", "inactive_file", 0));

    /* cpu.max is "QUOTA PERIOD", so the quota is the key of the period. */
    int64_t quota = kernel_file_number(group, "cpu.max", NULL, 0);
    char key[24];
    snprintf(key, sizeof key, "%" PRId64, quota);
    limit_processors(limits, quota, kernel_file_number(group, "cpu.max", key, 0));
}

static bool list_has(const char *list, const char *item) {
    size_t length = strlen(item);
    for (const char *at = list;; at++) {
        size_t span = strcspn(at, ",");
        if (span == length && strncmp(at, item, length) == 0) return true;
        at += span;
        if (!*at) return false;
    }
}

/* This process's group in the hierarchy of a controller, which is "" for version 2. */
static bool find_group(const char *root, const char *controller, char group[PATH_MAX]) {
    FILE *file = kernel_file_open(root, "proc/self/cgroup");
    if (!file) return false;
    char line[PATH_MAX];
    bool found = false;
    while (!found && fgets(line, sizeof line, file)) { /* ID:CONTROLLERS:PATH */
        char *rest = line;
        strsep(&rest, ":");
        const char *controllers = strsep(&rest, ":");
        found = rest && list_has(controllers, controller);
        if (found) snprintf(group, PATH_MAX, "%s", strsep(&rest, "\n"));
    }
    fclose(file);
    return found;
}

/* `top` is the group that is mounted at `point`: in a container, often the process's own. */
static void read_hierarchy(const char *root, const char *controller, const char *top, const char *point,
                           struct cgroup_limits *limits) {
    char group[PATH_MAX], folder[PATH_MAX];
    if (!find_group(root, controller, group)) return;
    size_t shared = strcmp(top, "/") == 0 ? 0 : strlen(top);
    if (strncmp(group, top, shared) != 0) return;
    snprintf(folder, sizeof folder, "%s%s%s", root, point, group + shared);
    const char *mount_end = folder + strlen(root) + strlen(point);
    for (;;) {
        (*controller ? read_version_1 : read_version_2)(folder, limits);
        char *slash = strrchr(folder, '/');
        if (!slash || slash < mount_end) return;
        *slash = '\0';
    }
}

struct cgroup_limits cgroup_read_limits(const char *root) {
    struct cgroup_limits limits = {INT64_MAX, INT64_MAX, INFINITY};
    FILE *mounts = kernel_file_open(root, "proc/self/mountinfo");
    if (!mounts) return limits;
    char *line = NULL;
    size_t size = 0;
    while (getline(&line, &size, mounts) > 0) {
        char top[1024], point[1024], type[16], options[256];
        const char *tail = strstr(line, " - ");
        if (!tail || sscanf(line, "%*s %*s %*s %1023s %1023s", top, point) != 2) continue;
        if (sscanf(tail, " - %15s %*s %255s", type, options) != 2) continue;
        if (strcmp(type, "cgroup2") == 0) read_hierarchy(root, "", top, point, &limits);
        if (strcmp(type, "cgroup") != 0) continue;
        if (list_has(options, "memory")) read_hierarchy(root, "memory", top, point, &limits);
        if (list_has(options, "cpu")) read_hierarchy(root, "cpu", top, point, &limits);
    }
    free(line);
    fclose(mounts);
    return limits;
}
