/* Copies and fills for a dry run, in which memory that nothing has touched stays so, and costs nothing. */
#pragma once

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Copies the parts of the rows that lie in resident pages. The rest of the destination keeps its contents. */
void sparse_copy(void *to, size_t to_pitch, const void *from, size_t from_pitch, size_t width, size_t height);
/* As memset to 0. */
void sparse_clear(void *memory, size_t bytes);

#ifdef __cplusplus
}
#endif
