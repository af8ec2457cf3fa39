/* Byte counts as people write and read them. */
#pragma once

#include <stdint.h>

#include "proto/support/error.h"

#define KIB ((int64_t)1 << 10)
#define MIB ((int64_t)1 << 20)
#define GIB ((int64_t)1 << 30)

/* Reads "4096", "64G", "1.5 GiB" or "512mb". Every unit is a power of 1024. */
bool size_parse(const char *text, int64_t *bytes, struct error *error);

struct size_text {
    char text[24];
};

/* "135 bytes" or "1.5 GiB". `size_format(n).text` lasts until the end of the statement. */
struct size_text size_format(int64_t bytes);
