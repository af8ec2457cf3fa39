/* From a batch of sequences to one step: a row for each token. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/model/state.h"

static int64_t lay_out(const struct model *model, struct step_buffer *b) {
    struct arena arena = {.base = b->memory};
    int64_t row_bytes = (int64_t)model->plan->capacity.chunk * 4;
    struct step *step = &b->step;
    step->token = b->token = arena_take(&arena, row_bytes);
    step->position = b->position = arena_take(&arena, row_bytes);
    step->first_page = b->first_page = arena_take(&arena, row_bytes);
    step->output_row = b->output_row = arena_take(&arena, row_bytes);
    step->cos_sin = b->cos_sin = arena_take(&arena, row_bytes * description_cos_sin_floats(model->d));
    step->state_from = b->state_from = arena_take(&arena, row_bytes);
    step->state_to = b->state_to = arena_take(&arena, row_bytes);
    step->pages = b->pages = arena_take(&arena, model->extents.page_tables * 4);
    step->window_pages = b->window_pages =
        arena_take(&arena, description_has_windows(model->d) ? model->extents.page_tables * 4 : 0);
    return arena.used;
}

bool step_buffer_create(const struct model *model, struct step_buffer *buffer, struct error *error) {
    *buffer = (struct step_buffer){0};
    buffer->memory = calloc(lay_out(model, buffer), 1);
    if (!buffer->memory) return fail_memory(error);
    lay_out(model, buffer);
    return true;
}

/* The angle is rounded to a float first, as transformers rounds it. */
static void fill_cos_sin(const struct rope *rope, int position, float *cos_sin) {
    for (int i = 0, pairs = rope->dims / 2; i < pairs; i++) {
        float angle = (float)position * rope->frequencies[i];
        cos_sin[i] = cosf(angle) * rope->amplitude;
        cos_sin[pairs + i] = sinf(angle) * rope->amplitude;
    }
}

/* An entry of compressed KV has the position of its first token. */
static void fill_ropes(const struct description *d, int position, float *cos_sin) {
    for (const struct rope *rope = d->ropes; rope < d->ropes + d->rope_count; rope++)
        if ((position + 1) % rope->period == 0) fill_cos_sin(rope, position + 1 - rope->period, cos_sin + rope->offset);
}

/* Between two slices, the state waits in the slot where it will end. */
static void fill_states(const struct model *model, struct step_buffer *buffer, const struct batch_sequence *s,
                        int first_row) {
    int32_t *from = buffer->state_from + first_row, *to = buffer->state_to + first_row;
    for (int i = 0; i < s->count; i++)
        to[i] = s->save_count && (first_row + i + 1) % model->extents.slice == 0 ? s->saves[s->save_count - 1].slot
                                                                                 : NO_STATE;
    for (int i = 0; i < s->save_count; i++) to[s->saves[i].end - 1 - s->position] = s->saves[i].slot;
    from[0] = s->position ? s->state : NO_STATE;
    memcpy(from + 1, to, (s->count - 1) * sizeof *to);
}

void step_fill(const struct model *model, struct step_buffer *buffer, const struct batch_sequence *sequences,
               int count) {
    struct step *step = &buffer->step;
    step->tokens = step->outputs = step->page_count = 0;
    step->sequences = count;
    buffer->may_defer = true;
    step->ticket = model->pass.ticket;
    for (const struct batch_sequence *s = sequences; s < sequences + count; s++) {
        buffer->may_defer &= s->may_defer;
        fill_states(model, buffer, s, step->tokens);
        for (int i = 0; i < s->count; i++) {
            int row = step->tokens++;
            buffer->token[row] = s->tokens[i];
            buffer->position[row] = s->position + i;
            buffer->first_page[row] = step->page_count;
            fill_ropes(model->d, s->position + i, buffer->cos_sin + row * description_cos_sin_floats(model->d));
            if (i >= s->count - s->trailing - s->outputs && i < s->count - s->trailing)
                buffer->output_row[step->outputs++] = row;
        }
        int pages = (int)ceil_div(s->position + s->count, PAGE_TOKENS);
        memcpy(buffer->pages + step->page_count, s->pages, pages * sizeof *s->pages);
        if (description_has_windows(model->d))
            memcpy(buffer->window_pages + step->page_count, s->window_pages, pages * sizeof *s->pages);
        step->page_count += pages;
    }
}
