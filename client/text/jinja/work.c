/* One compilation or rendering: its memory, its limits, and the way out when it fails. */
#include "client/text/jinja/work.h"

#include <stdarg.h>
#include <stdio.h>

#ifndef __has_feature
#define __has_feature(name) 0
#endif

/* A sanitizer sees only the bounds of whole blocks. */
#if defined(__SANITIZE_ADDRESS__) || __has_feature(address_sanitizer)
enum { BLOCK_BYTES = 1, ALIGNMENT = 16 };
#else
enum { BLOCK_BYTES = 64 << 10, ALIGNMENT = 16 };
#endif

struct work_block {
    struct work_block *next;
    size_t used, size;
    _Alignas(ALIGNMENT) char bytes[];
};

void work_fail(struct work *work, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(work->error->message, sizeof work->error->message, format, arguments);
    va_end(arguments);
    if (work->line) error_prefix(work->error, "line %d", work->line);
    longjmp(work->escape, JINJA_FAILED);
}

void *work_allocate(struct work *work, size_t count, size_t size) {
    if (count > (work->max_memory - work->memory) / size)
        work_fail(work, "the template takes more than %zu MiB of memory", work->max_memory >> 20);
    size *= count;
    work->memory += size;
    struct work_block *block = work->blocks;
    size_t start = block ? (block->used + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT : 0;
    if (!block || start + size > block->size) {
        size_t room = size > BLOCK_BYTES ? size : BLOCK_BYTES;
        if (!memory_take(room) || !(block = calloc(1, sizeof *block + room))) work_fail(work, "out of memory");
        struct work_block **place = size > BLOCK_BYTES && work->blocks ? &work->blocks->next : &work->blocks;
        block->size = room;
        block->next = *place;
        *place = block;
        start = 0;
    }
    block->used = start + size;
    return block->bytes + start;
}

void work_free(struct work_block *blocks) {
    for (struct work_block *next; blocks; blocks = next) {
        next = blocks->next;
        memory_give(blocks->size);
        free(blocks);
    }
}
