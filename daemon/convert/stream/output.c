/* The layout of one output file. */
#include "daemon/convert/stream/output.h"

#include <string.h>

#include "kernels/arithmetic.h"
#include "kernels/formats/nf4.h"

enum { NF4_GROUP_VALUES = NF4_BLOCK * NF4_GROUP };

int64_t output_keep(struct output *output, const void *data, int64_t size) {
    if (!output->literals.size) bytes_add(&output->literals, NULL, 1);
    int64_t at = output->literals.size;
    bytes_add(&output->literals, data, size);
    return at;
}

int64_t output_keep_text(struct output *output, const char *text) {
    return output_keep(output, text, (int64_t)strlen(text) + 1);
}

void output_stack(struct output *output, struct view_stack *stack, struct view view) {
    if (!stack->view_count) stack->first_view = BYTES_COUNT(output->views, struct view);
    if (!stack->across) stack->across = 1;
    view.at_row = stack->rows;
    if (++stack->view_count % stack->across == 0) stack->rows += view.rows;
    stack->cols = view.cols * stack->across;
    bytes_add(&output->views, &view, sizeof view);
}

struct grain segment_grain(const struct segment *segment) {
    switch (segment->kind) {
    case SEGMENT_COPY:
        return (struct grain){1, 1};
    case SEGMENT_VALUES:
    case SEGMENT_JOINED:
        return (struct grain){segment->stack.cols, format_row_bytes(segment->type, segment->stack.cols)};
    case SEGMENT_NF4_CODES:
        return (struct grain){NF4_GROUP_VALUES, NF4_GROUP_VALUES / 2};
    case SEGMENT_NF4_SCALES:
        return (struct grain){NF4_GROUP_VALUES, NF4_GROUP};
    case SEGMENT_NF4_GROUPS:
        return (struct grain){NF4_GROUP_VALUES, sizeof(float)};
    default:
        return (struct grain){0, segment->size};
    }
}

int64_t segment_size(const struct segment *segment) {
    int64_t values = segment->stack.rows * segment->stack.cols;
    if (segment->kind == SEGMENT_NF4_STATE) return NF4_STATE_BYTES;
    if (segment->kind == SEGMENT_NF4_CODES) return ceil_div(values, 2);
    if (segment->kind == SEGMENT_NF4_SCALES) return ceil_div(values, NF4_BLOCK);
    struct grain grain = segment_grain(segment);
    return grain.values ? ceil_div(values, grain.values) * grain.bytes : segment->size;
}

void output_add(struct output *output, struct segment segment) {
    if (!segment.size) return;
    segment.offset = output->size;
    output->size += segment.size;
    bytes_add(&output->segments, &segment, sizeof segment);
}

void output_add_bytes(struct output *output, struct bytes *bytes) {
    int64_t literal = output_keep(output, bytes->data, bytes->size);
    output_add(output, (struct segment){.kind = SEGMENT_LITERAL, .size = bytes->size, .literal = literal});
    output->literals.failed |= bytes->failed;
    bytes_free(bytes);
}

void output_add_copy(struct output *output, int file, int64_t offset, int64_t size) {
    struct segment segment = {.kind = SEGMENT_COPY, .size = size};
    output_stack(output, &segment.stack, view_of_run(file, offset, TYPE_F32, size));
    output_add(output, segment);
}

bool output_is_whole(const struct output *output) {
    return !(output->name.failed || output->segments.failed || output->views.failed || output->echoes.failed ||
             output->literals.failed);
}

void output_free(struct output *output) {
    bytes_free(&output->name);
    bytes_free(&output->segments);
    bytes_free(&output->views);
    bytes_free(&output->echoes);
    bytes_free(&output->literals);
    output->size = 0;
}
