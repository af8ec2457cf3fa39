/* Where a page of the KV cache lies on a GPU whose pages move between VRAM and pinned RAM.
 *
 * A frame in VRAM, or a slot in RAM, holds one page of every layer. Kernels get a layer's address in frame 0, and add a
 * page's offset to it. The table is read as they run, so a CUDA graph stays valid when pages move. */
#pragma once

#include "kernels/portable.h"

struct page_map {
    const int32_t *places; /* by page: its frame, or ~slot. NULL where a layer's pages are simply an array */
    int64_t frame_bytes;
    int64_t slot_offset, slot_bytes; /* of the slots in RAM, or of one layer's part of them that is staged in VRAM */
};

/* `map` may be NULL. */
PORTABLE int64_t page_offset(const struct page_map *map, int64_t page, int64_t page_bytes) {
    if (!map || !map->places) return page * page_bytes;
    int32_t place = map->places[page];
    return place < 0 ? map->slot_offset + ~place * map->slot_bytes : place * map->frame_bytes;
}
