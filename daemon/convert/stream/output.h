/* The layout of one output file, known from headers alone: consecutive segments, each with the recipe for its bytes. */
#pragma once

#include "daemon/convert/stream/bytes.h"
#include "daemon/convert/stream/view.h"

enum segment_kind {
    SEGMENT_LITERAL, /* bytes that are known beforehand, but for echoes */
    SEGMENT_COPY,    /* bytes of a source file, from the offset of its one view */
    SEGMENT_VALUES,  /* a tensor's values, encoded as `type` */
    SEGMENT_JOINED,  /* a tensor of 4-bit levels, joined with its scales into blocks of `type` */
    /* A tensor in NF4. Its codes come first, since the others need the mean of its scales. */
    SEGMENT_NF4_CODES,
    SEGMENT_NF4_SCALES,
    SEGMENT_NF4_GROUPS,
    SEGMENT_NF4_STATE, /* the literal, that mean and "}"; then padding, whose last four bytes give that text's length */
};

enum { NF4_STATE_BYTES = 256 };

/* Views one below the other, or with `across`, so many side by side in each band. All have the same number of columns.
 */
struct view_stack {
    int64_t first_view, view_count;
    int64_t rows, cols;
    int across;
};

/* Four bytes of a literal that repeat earlier ones of the file, which are not known beforehand. */
struct echo {
    int64_t from; /* in the file */
    int64_t to;   /* in the literal */
};

struct segment {
    enum segment_kind kind;
    enum weight_type type;
    int64_t offset, size;
    struct view_stack stack;
    int64_t literal; /* in output.literals */
    int64_t name;    /* of a tensor, in output.literals; 0 for none */
    int64_t crc_at;  /* if not 0, its CRC-32 goes to this earlier place in the file */
    int first_echo, echo_count;
};

struct output {
    struct bytes name; /* within the output's folder */
    int64_t size;
    struct bytes segments, views, echoes, literals;
};

/* Texts last as long as the output, but move: this returns a place in output.literals, which is never 0. */
int64_t output_keep(struct output *output, const void *data, int64_t size);
int64_t output_keep_text(struct output *output, const char *text);

/* Adds a view to a stack that starts as zeros, or with only `across` set. One stack is built at a time. */
void output_stack(struct output *output, struct view_stack *stack, struct view view);

/* The size of a tensor's segment, from its kind, type and stack. */
int64_t segment_size(const struct segment *segment);

/* Appends a segment that has all but its offset. */
void output_add(struct output *output, struct segment segment);
/* Appends a literal, and frees it. */
void output_add_bytes(struct output *output, struct bytes *bytes);
void output_add_copy(struct output *output, int file, int64_t offset, int64_t size);

/* Whether memory has been enough. */
bool output_is_whole(const struct output *output);
void output_free(struct output *output);

static inline struct segment *output_segments(const struct output *output) {
    return BYTES_ITEMS(output->segments, struct segment);
}

static inline int64_t output_segment_count(const struct output *output) {
    return BYTES_COUNT(output->segments, struct segment);
}

static inline const struct view *output_views(const struct output *output, const struct segment *segment) {
    return BYTES_ITEMS(output->views, struct view) + segment->stack.first_view;
}

/* A segment is cut into jobs between grains: each has so many values of its tensor, and so many bytes. */
struct grain {
    int64_t values, bytes;
};

struct grain segment_grain(const struct segment *segment);
