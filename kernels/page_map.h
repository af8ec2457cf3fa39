/* Where a page of the KV cache lies on a GPU whose pages move between VRAM and pinned RAM.
 *
 * A frame holds one page of every layer. Kernels get a layer's address in frame 0, and add a page's offset to it. The
 * table is read as they run, so a CUDA graph stays valid when pages move. */
#pragma once

#include "kernels/portable.h"

enum { NO_FRAME = -1 };

struct page_map {
    const int32_t *frames; /* by page. NULL where a layer's pages are simply an array */
    int64_t frame_bytes;
    int64_t spill_offset, spill_stride; /* of the pages with NO_FRAME: in RAM, or staged from there for one layer */
};

/* `map` may be NULL. */
PORTABLE int64_t page_offset(const struct page_map *map, int64_t page, int64_t page_bytes) {
    if (!map || !map->frames) return page * page_bytes;
    int32_t frame = map->frames[page];
    return frame == NO_FRAME ? map->spill_offset + page * map->spill_stride : frame * map->frame_bytes;
}
