/* Reads the ARC's statistics, whose lines are a name, a type and a value. */
#include "proto/support/zfs.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "proto/support/kernel_files.h"

/* Only the cached blocks count: the ARC's headers are in slabs that Linux may already count as reclaimable. */
int64_t zfs_reclaimable_bytes(const char *root) {
    FILE *file = kernel_file_open(root, "proc/spl/kstat/zfs/arcstats");
    if (!file) return 0;
    int64_t size = 0, min = 0, blocks = 0;
    for (char line[256], name[64], text[32]; fgets(line, sizeof line, file);) {
        if (sscanf(line, "%63s %*s %31s", name, text) != 2) continue;
        int64_t value = strtoll(text, NULL, 10);
        if (!strcmp(name, "size")) size = value;
        if (!strcmp(name, "c_min")) min = value;
        if (!strcmp(name, "data_size") || !strcmp(name, "metadata_size")) blocks += value;
    }
    fclose(file);
    return MAX(MIN(size - min, blocks), 0);
}
