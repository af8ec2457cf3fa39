/* The passes of a block drafter. Its KV cache has a projection of the target's features for each position so far. A
 * block is the anchor, which is the reply's last token, and then mask tokens. Its keys and values follow those in the
 * cache, until the features of the same positions replace them. */
#include "daemon/model/block_draft.h"

#include <stdlib.h>

bool block_draft_take_memory(struct model *model, struct error *error) {
    if (description_draft_method(model->d) != DRAFT_BLOCK) return true;
    const struct capacity *capacity = &model->plan->capacity;
    struct block_memory *memory = model->block = calloc(1, sizeof *memory);
    if (!memory) return fail_memory(error);
    memory->blocks = calloc(capacity->sequences, sizeof *memory->blocks);
    memory->tokens = calloc(capacity->chunk, sizeof *memory->tokens);
    return (memory->blocks && memory->tokens) || fail_memory(error);
}

void block_draft_free_memory(struct model *model) {
    if (!model->block) return;
    free(model->block->blocks);
    free(model->block->tokens);
    free(model->block);
}

int block_draft_rows(const struct model *model) {
    return (int)min64(model->d->drafter->drafting.block.rows, model->plan->capacity.chunk);
}

int block_draft_count(const struct model *model) {
    return block_draft_rows(model) - !model->d->drafter->drafting.block.from_anchor;
}

const struct batch_sequence *block_draft_expand(struct model *model, const struct batch_sequence *anchors, int count) {
    int rows = block_draft_rows(model);
    for (int i = 0; i < count; i++) {
        int32_t *tokens = model->block->tokens + (int64_t)i * rows;
        for (int row = 0; row < rows; row++)
            tokens[row] = row ? model->d->drafter->drafting.mask_token : anchors[i].tokens[0];
        struct batch_sequence *block = &model->block->blocks[i];
        *block = anchors[i];
        block->tokens = tokens;
        block->count = rows;
        block->trailing = block_draft_count(model) - block->outputs;
    }
    return model->block->blocks;
}

void block_draft_store_context(struct pass *pass) {
    const struct description *d = pass->d;
    const struct activations *a = activations_on(pass, pass->plan->head);
    forward_reset(pass, pass->model->d->layers, NULL);
    pass->device = pass->plan->head;
    pass->residual = RESIDUAL_ADD;
    RUN(pass, pass->self, begin, pass->step);
    RUN(pass, pass->device, rms_norm,
        &(struct rms_norm_operands){.input = a->final,
                                    .rows = pass->rows,
                                    .norm = d->global.of[W_CONTEXT_NORM],
                                    .epsilon = d->norm_epsilon,
                                    .out = a->hidden,
                                    .out_stride = d->hidden});
    for (int layer = pass->model->d->layers; layer < d->layers; layer++) {
        transfer_hidden(pass, pass->plan->layer[layer].attention);
        mixer_store_context(pass, layer);
    }
}

/* Each block's rows after its anchor. */
static void replace_mask_embeddings(struct pass *pass) {
    int64_t rows = pass->rows / pass->step->sequences, width = pass->d->hidden;
    transfer_hidden(pass, pass->plan->head);
    float *first = residual_rows(pass, pass->device) + width;
    drafter_write_mask_rows(pass, first, rows - 1);
    for (int block = 1; block < pass->step->sequences; block++)
        RUN(pass, pass->device, copy_bytes, first, first + block * rows * width, (rows - 1) * width * 4);
}

/* All rows go through the last layer too, as DFlash2's convolution reads those before an output. */
void block_draft_run(struct pass *pass) {
    const struct description *d = pass->d;
    forward_begin(pass, pass->model->d->layers, d->global.of[W_OUTPUT_NORM]);
    if (d->drafting.mask_row && pass->rows > pass->step->sequences) replace_mask_embeddings(pass);
    for (int layer = pass->model->d->layers; layer < d->layers; layer++)
        if (!forward_layer(pass, layer, false)) return;
    transfer_hidden(pass, pass->plan->head);
    residual_keep_outputs(pass);
    residual_read_for_head(pass, d->global.of, OUTPUT_MIX_ROLES);
    forward_head(pass, 0);
}
