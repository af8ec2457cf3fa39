/* The format of a record's file, and its place in memory. */
#include "daemon/engine/kv_cache/disk/record.h"

#include <endian.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/arithmetic.h"

enum { RECORD_BLOCK = 4096, RECORD_VERSION = 1 };

/* The same hash, with the CPU's widest vectors. Only some builds of libxxhash have it. */
__attribute__((weak)) __typeof__(XXH3_64bits_update) XXH3_64bits_update_dispatch;

/* The numbers are little-endian. */
struct record_footer {
    struct disk_key key;
    uint64_t bytes;
    uint64_t checksum; /* XXH3-64 of those bytes */
    uint64_t version;
    char magic[8];
};

_Static_assert(sizeof(struct record_footer) == 64, "the footer has no padding");

bool record_lay_out(struct record_layout *layout, const struct disk_transfer *transfer) {
    layout->vector_count = 0;
    layout->bytes = layout->direct_bytes = 0;
    for (const struct iovec *part = transfer->parts; part < transfer->parts + transfer->part_count; part++) {
        size_t blocks = part->iov_len / RECORD_BLOCK * RECORD_BLOCK;
        if (blocks && layout->direct_bytes == layout->bytes && (uintptr_t)part->iov_base % RECORD_BLOCK == 0 &&
            layout->vector_count < IOV_MAX - 1) {
            layout->vectors[layout->vector_count++] = (struct iovec){part->iov_base, blocks};
            layout->direct_bytes += (int64_t)blocks;
        }
        layout->bytes += (int64_t)part->iov_len;
    }
    layout->file_bytes = round_up(layout->bytes + (int64_t)sizeof(struct record_footer), RECORD_BLOCK);
    int64_t rest_bytes = layout->file_bytes - layout->direct_bytes;
    if (rest_bytes > layout->rest_room) {
        free(layout->rest);
        layout->rest = aligned_alloc(RECORD_BLOCK, rest_bytes);
        layout->rest_room = layout->rest ? rest_bytes : 0;
    }
    layout->vectors[layout->vector_count++] = (struct iovec){layout->rest, rest_bytes};
    if (!layout->hash) layout->hash = XXH3_createState();
    return layout->rest && layout->hash;
}

/* Copies between the parts and `rest`, and returns the footer for what the parts then hold. */
static struct record_footer copy_and_hash(struct record_layout *layout, const struct disk_transfer *transfer,
                                          bool to_parts) {
    XXH3_64bits_reset(layout->hash);
    int64_t offset = 0;
    for (const struct iovec *part = transfer->parts; part < transfer->parts + transfer->part_count; part++) {
        int64_t length = (int64_t)part->iov_len, direct = max64(layout->direct_bytes - offset, 0);
        if (direct < length) {
            uint8_t *own = (uint8_t *)part->iov_base + direct;
            uint8_t *copy = layout->rest + (offset + direct - layout->direct_bytes);
            memcpy(to_parts ? own : copy, to_parts ? copy : own, length - direct);
        }
        (XXH3_64bits_update_dispatch ? XXH3_64bits_update_dispatch : XXH3_64bits_update)(layout->hash, part->iov_base,
                                                                                         part->iov_len);
        offset += length;
    }
    return (struct record_footer){transfer->key, htole64(layout->bytes), htole64(XXH3_64bits_digest(layout->hash)),
                                  htole64(RECORD_VERSION), "kmoe-kv"};
}

static uint8_t *footer_of(const struct record_layout *layout) {
    return layout->rest + (layout->file_bytes - layout->direct_bytes) - sizeof(struct record_footer);
}

void record_seal(struct record_layout *layout, const struct disk_transfer *transfer) {
    struct record_footer footer = copy_and_hash(layout, transfer, false);
    uint8_t *padding = layout->rest + (layout->bytes - layout->direct_bytes);
    memset(padding, 0, footer_of(layout) - padding);
    memcpy(footer_of(layout), &footer, sizeof footer);
}

bool record_unseal(struct record_layout *layout, const struct disk_transfer *transfer) {
    struct record_footer footer = copy_and_hash(layout, transfer, true);
    return memcmp(footer_of(layout), &footer, sizeof footer) == 0;
}

void record_layout_free(struct record_layout *layout) {
    free(layout->rest);
    XXH3_freeState(layout->hash);
    layout->rest = NULL;
    layout->rest_room = 0;
    layout->hash = NULL;
}
