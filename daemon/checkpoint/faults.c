/* Gathers the faults of a checkpoint. */
#include "daemon/checkpoint/faults.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "kernels/arithmetic.h"
#include "proto/support/log.h"

enum { MAX_LISTED = 1000 };

void faults_add(struct faults *faults, const char *format, ...) {
    struct error fault;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(fault.message, sizeof fault.message, format, arguments);
    va_end(arguments);

    faults->count++;
    if (faults->count == 1) faults->first = fault;
    if (faults->quiet) return;
    if (faults->count == 2) log_error("%s", faults->first.message);
    if (faults->count >= 2 && faults->count <= MAX_LISTED) log_error("%s", fault.message);
}

bool faults_none(const struct faults *faults, struct error *error) {
    if (faults->count == 0) return true;
    *error = faults->first;
    if (faults->count > 1)
        error_prefix(error, "the model has %" PRId64 " faults (see the log); the first", faults->count);
    return false;
}

struct excerpt excerpt_of(const char *bytes, int64_t length) {
    struct excerpt excerpt = {{0}};
    int64_t kept = min64(length, sizeof excerpt.text - sizeof "...");
    while (kept > 0 && kept < length && (bytes[kept] & 0xC0) == 0x80) kept--; /* not within a UTF-8 character */
    for (int64_t i = 0; i < kept; i++) excerpt.text[i] = (uint8_t)bytes[i] < ' ' || bytes[i] == 0x7F ? '?' : bytes[i];
    if (kept < length) memcpy(excerpt.text + kept, "...", sizeof "...");
    return excerpt;
}
