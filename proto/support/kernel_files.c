/* Numbers from the text files under /proc and /sys. */
#include "proto/support/kernel_files.h"

#include <limits.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

FILE *kernel_file_open(const char *folder, const char *name) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return fopen(path, "re");
}

int64_t kernel_file_number(const char *folder, const char *name, const char *key, int64_t absent) {
    FILE *file = kernel_file_open(folder, name);
    if (!file) return absent;
    char word[64];
    bool wanted = !key;
    int64_t number = absent;
    while (fscanf(file, "%63s", word) == 1) {
        if (wanted) {
            char *end = NULL;
            int64_t value = strtoll(word, &end, 10);
            if (!*end) number = value;
            break;
        }
        wanted = strcmp(word, key) == 0;
    }
    fclose(file);
    return number;
}
