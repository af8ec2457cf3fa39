/* Asynchronous copies to shared memory. The destination is spoilt at once, and filled only when the thread waits. */
#pragma once

#include <stddef.h>

#pragma GCC visibility push(hidden)
void __pipeline_memcpy_async(void *shared, const void *global, size_t bytes);
void __pipeline_commit();
/* Takes only 0: it waits for all that the thread has committed. */
void __pipeline_wait_prior(size_t prior);
#pragma GCC visibility pop
