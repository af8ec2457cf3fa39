/* Counts the memory that a thread takes for one request. */
#include "client/text/memory.h"

static _Thread_local struct memory_account *current;

struct memory_account *memory_account_swap(struct memory_account *account) {
    struct memory_account *old = current;
    current = account;
    return old;
}

bool memory_take(size_t bytes) {
    if (!current) return true;
    if (current->refused) return false;
    current->used += bytes;
    current->refused = current->used > current->granted && !current->grant(current);
    if (current->refused) current->used -= bytes;
    return !current->refused;
}

void memory_give(size_t bytes) {
    if (current) current->used -= bytes < current->used ? bytes : current->used;
}
