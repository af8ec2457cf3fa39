/* The engine's calls to the drafter, by its kind. */
#include "daemon/model/drafter.h"

#include "daemon/model/block_draft.h"

static bool drafts_in_parallel(const struct description *d) {
    return description_draft_method(d) == DRAFT_EAGLE3 && d->drafter->drafting.mask_row;
}

struct drafter model_drafter(const struct model *model) {
    const struct description *d = model->d, *own = description_of_layer(d, d->layers);
    enum draft_method method = description_draft_method(d);
    if (!method) return (struct drafter){.kind = DRAFTER_NONE};
    const struct weight *short_head = d->layer[d->layers].of[W_MTP_HEAD];
    /* A row of logits may go on, through padding that the model lacks. */
    bool blocks = method == DRAFT_BLOCK;
    return (struct drafter){.kind = blocks ? DRAFTER_BLOCK : DRAFTER_AUTOREGRESSIVE,
                            .reads_hidden = method != DRAFT_MODEL,
                            .has_state = d->drafter && layers_have_state(d, d->layers, own->layers),
                            .parallel = drafts_in_parallel(d),
                            .block_rows = blocks ? block_draft_rows(model) : 0,
                            .block_drafts = blocks ? block_draft_count(model) : 0,
                            .has_confidence = own->global.of[W_CONFIDENCE] != NULL,
                            .vocabulary = (int)min64(short_head ? short_head->rows : own->vocabulary, d->vocabulary),
                            .ids = own->drafting.ids};
}

double model_take_upkeep_seconds(struct model *model) {
    double seconds = model->upkeep_seconds;
    model->upkeep_seconds = 0;
    return seconds;
}

void drafter_run_pass(struct pass *pass, void *unused) {
    (void)unused;
    const struct description *d = pass->d;
    if (!d->drafter) return mtp_run_pass(pass);
    pass->d = d->drafter;
    if (pass->d->drafting.method == DRAFT_EAGLE3) {
        eagle_run_pass(pass, d->layers);
    } else if (pass->d->drafting.method == DRAFT_BLOCK) {
        (pass->step->outputs ? block_draft_run : block_draft_store_context)(pass);
    } else {
        forward_begin(pass, d->layers, pass->d->global.of[W_OUTPUT_NORM]);
        forward_from(pass, d->layers);
    }
    pass->d = d;
}

void drafter_write_mask_rows(struct pass *pass, float *rows, int64_t count) {
    const float *row = pass->d->drafting.mask_row;
    int64_t width = pass->d->hidden;
    if (pass->device == DEVICE_HOST)
        RUN(pass, DEVICE_HOST, copy_bytes, row, rows, width * 4);
    else
        transfer_receive(pass, pass->device,
                         transfer_send_through(pass, DEVICE_HOST, pass->boxes->mask_row, row, width), rows, false);
    for (int64_t done = 1; done < count; done *= 2)
        RUN(pass, pass->device, copy_bytes, rows, rows + done * width, min64(done, count - done) * width * 4);
}

struct drafter_sources {
    const struct batch_sequence *sequences;
    int count;
};

/* Closes the gaps between the sequences' hidden states, in pieces that do not overlap their targets. */
static void gather_sources(struct pass *pass, void *context) {
    const struct drafter_sources *sources = context;
    int64_t width = drafter_row_floats(pass->d), row = 0;
    float *rows = activations_on(pass, pass->plan->head)->final;
    for (const struct batch_sequence *s = sources->sequences; s < sources->sequences + sources->count; s++) {
        for (int64_t done = 0, gap = s->source - row; gap && done < s->count; done += gap)
            RUN(pass, pass->plan->head, copy_bytes, rows + (s->source + done) * width, rows + (row + done) * width,
                min64(gap, s->count - done) * width * 4);
        row += s->count;
    }
}

bool model_draft(struct model *model, const struct batch_sequence *sequences, int count, bool chained,
                 struct error *error) {
    if (chained && drafts_in_parallel(model->d)) return model_forward_mtp(model, sequences, count, true, error);
    int before_last = 0;
    for (int i = 0; i + 1 < count; i++) before_last += sequences[i].count;
    if (description_keeps_rows(model->d) && sequences[count - 1].source != before_last &&
        !pass_run(model, gather_sources, &(struct drafter_sources){sequences, count}, error))
        return false;
    return model_forward_mtp(model, sequences, count, false, error);
}

bool model_draft_block(struct model *model, const struct batch_sequence *sequences, int count, struct error *error) {
    return model_forward_mtp(model, block_draft_expand(model, sequences, count), count, false, error);
}

float *model_draft_logits(struct model *model, int output, int32_t previous, float *confidence, struct error *error) {
    *confidence = 0;
    return model->block ? block_head_follow(model, output, previous, confidence, error)
                        : model_logits(model, output, error);
}
