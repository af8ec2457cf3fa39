/* A layer's router, network and experts on a card. Routing never leaves it, so a graph can hold all of this. */
#include "daemon/backend/cuda/card.h"

enum { LEAST_ROUTER_PART = 128 };

static struct gpu_choices choices_from(const struct card *card, int64_t first, int tokens) {
    const struct description *d = card->d;
    float *row = card->backend.activations.routed + first * card->extents.routed_stride;
    return (struct gpu_choices){.chosen = routed_choices(d, row),
                                .mix = routed_mix(d, row),
                                .stride = card->extents.routed_stride,
                                .tokens = tokens,
                                .top_k = d->routing.top_k,
                                .expert_count = d->routing.experts};
}

static struct gpu_preparation routed_preparation(const struct card *card, int tokens) {
    return (struct gpu_preparation){.from = {card->backend.activations.routed, card->extents.routed_stride, 0},
                                    .rows = tokens,
                                    .heads = 1,
                                    .cols = (int)card->d->hidden,
                                    .few = tokens <= GPU_FEW_TOKENS,
                                    .to = card->scratch.inputs};
}

static struct gpu_product routing_product(const struct card *card, const struct weight *weight, int tokens, int parts,
                                          float *out) {
    struct gpu_product product = card_exact_product(card, weight, tokens, parts, out);
    product.inputs.floats = card->backend.activations.routed;
    product.float_stride = card->extents.routed_stride;
    return product;
}

static void choose_experts(struct card *card, int layer, int tokens) {
    const struct description *d = card->d;
    int parts = tokens <= GPU_FEW_TOKENS ? GPU_ROUTER_PARTS : 1;
    while (parts > 1 && (d->hidden % (8L * parts) || d->hidden / parts < LEAST_ROUTER_PART)) parts /= 2;
    int64_t experts = d->routing.experts;
    float *logits = parts > 1 ? card->scratch.router_parts : card->backend.activations.gate_logits;
    struct gpu_product product = routing_product(card, d->layer[layer].of[W_ROUTER], tokens, parts, logits);
    product.target[0].bias = card_matrix(card, d->layer[layer].of[W_LOGIT_BIAS], 0);
    gpu_multiply_few(&card->queue, &product);
    struct gpu_choices choices = choices_from(card, 0, tokens);
    choices.table = card_matrix(card, d->layer[layer].of[W_ROUTER_TABLE], 0);
    choices.token = card->on_card.token;
    choices.kept_row = tokens < card->step->tokens ? card->on_card.output_row : NULL;
    gpu_choose(&card->queue, &d->routing, logits, parts, card_matrix(card, d->layer[layer].of[W_ROUTER_BIAS], 0),
               &choices, card->scratch.counts + layer * experts);
}

void cuda_route(struct backend *backend, int layer, int tokens) {
    struct card *card = card_of(backend);
    const struct description *d = card->d;
    struct gpu_preparation job = routed_preparation(card, tokens);
    job.copy = job.from.values;
    job.copy_stride = job.from.token_stride;
    job.from = (struct head_rows){backend->activations.hidden, d->hidden, 0};
    job.norm = card_matrix(card, d->layer[layer].of[W_FFN_NORM], 0);
    job.epsilon = d->norm_epsilon;
    gpu_prepare(&card->queue, &job);
    card->inputs_are_routed = true;
    if (d->layer[layer].of[W_ROUTER]) choose_experts(card, layer, tokens);
}

/* A product's inputs, from routed row `first` on, which is 0 for few tokens. */
static struct gpu_product rising_product(struct card *card, const struct feed_forward *job, int64_t first) {
    if (!card->inputs_are_routed) {
        struct gpu_preparation preparation = routed_preparation(card, job->tokens);
        gpu_prepare(&card->queue, &preparation);
        card->inputs_are_routed = true;
    }
    int64_t hidden = card->d->hidden;
    struct gpu_product product = {
        .cols = (int)hidden, .inputs = card->scratch.inputs, .float_stride = hidden, .scale = 1, .heads = 1};
    product.inputs.halves += first * hidden;
    product.inputs.factors += first;
    return product;
}

/* Takes `product` through gate, up and SwiGLU, which give `rows` rows, and leaves it as the product of down. */
static void rise(struct card *card, const struct weight *const *weights, bool few, int rows, const float *row_gates,
                 struct gpu_product *product) {
    const struct gpu_scratch *s = &card->scratch;
    int64_t width = weights[0]->rows;
    product->targets = 2;
    product->target[0] = card_target(card, weights[0], s->gates, width);
    product->target[1] = card_target(card, weights[1], s->ups, width);
    card_multiply(card, few, product);
    gpu_prepare(&card->queue, &(struct gpu_preparation){.from = {s->gates, width, 0},
                                                        .ups = s->ups,
                                                        .gating = card->d->gating,
                                                        .row_gates = row_gates,
                                                        .rows = rows,
                                                        .heads = 1,
                                                        .cols = (int)width,
                                                        .row_limit = product->groups.totals,
                                                        .few = few,
                                                        .to = s->intermediates});
    product->targets = 1;
    product->target[0] = card_target(card, weights[2], s->expert_outputs, card->d->hidden);
    product->cols = (int)width;
    product->float_stride = width;
    product->inputs = s->intermediates;
    product->first_matrix = GPU_DOWN;
    product->choices_settled = true;
}

static void run_network(struct card *card, const struct feed_forward *job) {
    bool few = job->tokens <= GPU_FEW_TOKENS;
    const struct weight *shared_gate = card->d->layer[job->layer].of[W_SHARED_GATE];
    float *gates = card->backend.activations.shared_gates;
    if (shared_gate) {
        struct gpu_product product = routing_product(card, shared_gate, job->tokens, 1, gates);
        gpu_multiply_few(&card->queue, &product);
    }
    for (int64_t first = 0; first < job->tokens; first += card->extents.slice) {
        struct gpu_product product = rising_product(card, job, first);
        product.tokens = (int)min64(card->extents.slice, job->tokens - first);
        rise(card, &card->d->layer[job->layer].of[W_GATE], few, product.tokens, shared_gate ? gates + first : NULL,
             &product);
        product.target[0].out = job->out + first * card->d->hidden;
        product.scale = card->d->residual_scale;
        product.add = job->add;
        card_multiply(card, few, &product);
    }
}

void cuda_run_round(struct card *card, const struct expert_round *round) {
    const struct description *d = card->d;
    const struct feed_forward *job = round->job;
    bool few = job->tokens <= GPU_FEW_TOKENS;
    struct gpu_product product = rising_product(card, job, round->first);
    product.tokens = 1;
    product.choices = choices_from(card, round->first, round->tokens);
    product.choices.experts = round->table;
    product.choices.round = round->round;
    product.choices_settled = round->after_network;
    if (!few) {
        product.groups = card->scratch.groups;
        product.most_tiles = (int)(min64(round->experts, round->pairs) + round->pairs / GPU_TILE_TOKENS);
        gpu_group(&card->queue, &product.choices, &product.groups);
    }
    rise(card, &d->layer[job->layer].of[W_EXPERT_GATE], few, (int)round->pairs, NULL, &product);
    card_multiply(card, few, &product);
    gpu_combine(&card->queue, &product.choices, product.groups.row_of, card->scratch.expert_outputs, (int)d->hidden,
                d->residual_scale, job->out + round->first * d->hidden, job->add);
}

void cuda_feed_forward(struct backend *backend, const struct feed_forward *job) {
    struct card *card = card_of(backend);
    const struct routing *routing = &card->d->routing;
    struct feed_forward rest = *job;
    bool network = job->network && card->d->layer[job->layer].of[W_GATE];
    if (network) {
        run_network(card, job);
        rest.add = true;
    }
    if (!card->layer[job->layer].experts) {
        if (!rest.add)
            gpu_note(&card->queue, cudaMemsetAsync(job->out, 0, job->tokens * card->d->hidden * sizeof *job->out,
                                                   card->queue.stream));
        return;
    }
    struct expert_round round = {.job = &rest,
                                 .table = card->scratch.experts + (int64_t)job->layer * routing->experts,
                                 .experts = card->layer[job->layer].experts,
                                 .after_network = network};
    for (; round.first < job->tokens; round.first += round.tokens) {
        round.tokens = (int)min64(card->scratch.round_rows / routing->top_k, job->tokens - round.first);
        round.pairs = (int64_t)round.tokens * routing->top_k;
        cuda_run_round(card, &round);
    }
}

void cuda_take_counts(struct backend *backend, uint64_t *counts) {
    struct card *card = card_of(backend);
    struct gpu_queue *queue = &card->queue;
    int64_t experts = card->d->routing.experts, bytes = experts * (int64_t)sizeof *counts;
    for (int layer = 0; layer < description_all_layers(card->d); layer++) {
        if (!card->d->layer[layer].of[W_ROUTER] || card->plan->layer[layer].feed_forward != card->device) continue;
        unsigned long long *on_card = card->scratch.counts + layer * experts;
        gpu_note(queue, cudaMemcpyAsync(card->pinned_counts, on_card, bytes, cudaMemcpyDeviceToHost, queue->stream));
        gpu_note(queue, cudaMemsetAsync(on_card, 0, bytes, queue->stream));
        if (!gpu_note(queue, cudaStreamSynchronize(queue->stream))) return;
        for (int e = 0; e < experts; e++) counts[layer * experts + e] += card->pinned_counts[e];
    }
}
