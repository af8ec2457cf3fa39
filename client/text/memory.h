/* Counts the memory that a thread takes for one request, so that the gateway can bound the sum over all requests.
 * Whatever grows with a request calls memory_take before it allocates. A thread with no account has no limit. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct memory_account {
    size_t used, granted; /* bytes */
    /* Tries to raise `granted` to `used`. */
    bool (*grant)(struct memory_account *account);
    bool refused; /* it could not, and every later memory_take fails */
};

/* Makes `account`, which may be NULL, this thread's. Returns the one that it had. */
struct memory_account *memory_account_swap(struct memory_account *account);

bool memory_take(size_t bytes);
/* What is never given back counts until the request ends. */
void memory_give(size_t bytes);
