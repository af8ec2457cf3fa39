/* An error as a sentence, handed up to the one place that prints or sends it. */
#pragma once

#include <stdbool.h>

/* The message names the action, the value and the remedy. It has no final full stop or newline. */
struct error {
    char message[4096];
};

void error_set(struct error *error, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Puts "CONTEXT: " before the message. */
void error_prefix(struct error *error, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Both are false, for `return fail(error, ...)`. They are macros so that static analysis sees that. */
#define fail(error, ...) (error_set(error, __VA_ARGS__), false)
#define fail_memory(error) fail(error, "out of memory")
