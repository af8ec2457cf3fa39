/* Launches a layer's router, MLP and experts' GEMMs on a GPU. Routing never leaves it, so a graph can hold all this. */
#include "daemon/backend/cuda/cuda.h"
#include "daemon/placement/roles.h"
#include "kernels/cuda/expert_rounds.h"
#include "kernels/formats/layout.h"

enum { MIN_ROUTER_PART = 128 };

static struct gpu_choices choices_from(const struct routed_rows *routed, int64_t first, int tokens) {
    return (struct gpu_choices){.chosen = routed_choices(routed, first),
                                .mix = routed_mix(routed, first),
                                .stride = routed->stride,
                                .tokens = tokens,
                                .top_k = routed->routing->top_k,
                                .expert_count = routed->routing->experts};
}

static struct gpu_preparation routed_preparation(const struct cuda *cuda, int layer, const struct routed_rows *routed,
                                                 int tokens) {
    const struct weight *const *of = cuda->d->layer[layer].of;
    const struct weight *readers[] = {of[W_GATE], of[W_UP], of[W_EXPERT_GATE], of[W_EXPERT_UP]};
    return (struct gpu_preparation){.from = {routed->values, routed->stride, 0},
                                    .rows = tokens,
                                    .heads = 1,
                                    .cols = (int)routed->width,
                                    .few = tokens <= GPU_FEW_TOKENS,
                                    .to = cuda_inputs_for(readers, 4, cuda->scratch.inputs)};
}

static struct gpu_matmul router_matmul(const struct cuda *cuda, const struct weight *weight,
                                       const struct routed_rows *routed, int tokens, int parts, float *out) {
    struct gpu_matmul matmul = cuda_exact_matmul(cuda, weight, tokens, parts, out);
    matmul.inputs.floats = routed->values;
    matmul.float_stride = routed->stride;
    return matmul;
}

static void choose_experts(struct cuda *cuda, const struct route_operands *o) {
    const struct routing *routing = o->routed.routing;
    int64_t width = o->routed.width;
    int parts = o->tokens <= GPU_FEW_TOKENS ? GPU_ROUTER_PARTS : 1;
    while (parts > 1 && (width % (8L * parts) || width / parts < MIN_ROUTER_PART)) parts /= 2;
    float *logits = parts > 1 ? cuda->scratch.router_parts : o->logits;
    struct gpu_matmul matmul = router_matmul(cuda, o->router, &o->routed, o->tokens, parts, logits);
    matmul.target[0].bias = cuda_matrix(cuda, o->logit_bias, 0);
    matmul.scale = o->scale;
    if (o->router_norm) {
        cuda_operations.rms_norm(&cuda->backend, &(struct rms_norm_operands){o->input, o->tokens, o->router_norm,
                                                                             o->epsilon, o->normed, width, false, 1});
        matmul.inputs.floats = o->normed;
        matmul.float_stride = width;
    }
    gpu_gemv(&cuda->queue, &matmul);
    struct gpu_choices choices = choices_from(&o->routed, 0, o->tokens);
    choices.table = cuda_matrix(cuda, o->table, 0);
    choices.expert_scales = cuda_matrix(cuda, o->expert_scales, 0);
    choices.token = cuda->on_gpu.token;
    choices.kept_row = o->tokens < cuda->step->tokens ? cuda->on_gpu.output_row : NULL;
    gpu_router_top_k(&cuda->queue, routing, logits, parts, cuda_matrix(cuda, o->choice_bias, 0), &choices,
                     o->uncounted ? NULL : cuda->scratch.counts + expert_row(cuda->d, o->layer));
}

void cuda_route(struct backend *backend, const struct route_operands *o) {
    struct cuda *cuda = cuda_of(backend);
    struct gpu_preparation job = routed_preparation(cuda, o->layer, &o->routed, o->tokens);
    job.copy = job.from.values;
    job.copy_stride = job.from.token_stride;
    job.from = (struct head_rows){(float *)o->input, o->routed.width, 0};
    job.norm = cuda_matrix(cuda, o->norm, 0);
    job.epsilon = o->epsilon;
    gpu_prepare(&cuda->queue, &job);
    cuda->prepared_rows = o->routed.values;
    if (o->router) choose_experts(cuda, o);
}

/* A matmul whose inputs are the routed rows from `first` on, which is 0 for a gemv. It lacks its targets. */
static struct gpu_matmul gate_up_matmul(struct cuda *cuda, const struct feed_forward *job, int64_t first) {
    if (cuda->prepared_rows != job->routed.values) {
        struct gpu_preparation preparation = routed_preparation(cuda, job->layer, &job->routed, job->tokens);
        gpu_prepare(&cuda->queue, &preparation);
        cuda->prepared_rows = job->routed.values;
    }
    int64_t hidden = job->routed.width;
    struct gpu_matmul matmul = {
        .cols = (int)hidden, .inputs = cuda->scratch.inputs, .float_stride = hidden, .scale = 1, .heads = 1};
    matmul.inputs.levels += first * hidden;
    matmul.inputs.scales += first * hidden / GROUP_VALUES;
    matmul.inputs.halves += first * hidden;
    matmul.inputs.factors += first;
    return matmul;
}

/* Runs gate/up and the activation, which give `rows` rows, and turns `matmul` into the down projection of those. */
static void gate_up(struct cuda *cuda, const struct feed_forward *job, const struct weight *const *weights, bool few,
                    int rows, const float *row_gates, struct gpu_matmul *matmul) {
    const struct gpu_scratch *s = &cuda->scratch;
    int64_t width = weights[0]->rows;
    matmul->targets = 2;
    matmul->target[0] = cuda_target(cuda, weights[0], s->gates, width);
    matmul->target[1] = cuda_target(cuda, weights[1], s->ups, width);
    cuda_ordered_matmul(cuda, few, *matmul, rows);
    gpu_prepare(&cuda->queue, &(struct gpu_preparation){.from = {s->gates, width, 0},
                                                        .ups = s->ups,
                                                        .gating = job->gating,
                                                        .row_gates = row_gates,
                                                        .rows = rows,
                                                        .heads = 1,
                                                        .cols = (int)width,
                                                        .row_limit = matmul->groups.totals,
                                                        .few = few,
                                                        .to = cuda_inputs_for(&weights[2], 1, s->intermediates)});
    matmul->targets = 1;
    matmul->target[0] = cuda_target(cuda, weights[2], s->expert_outputs, job->routed.width);
    matmul->cols = (int)width;
    matmul->float_stride = width;
    matmul->inputs = s->intermediates;
    matmul->first_matrix = GPU_DOWN;
    matmul->choices_settled = true;
}

static void run_mlp(struct cuda *cuda, const struct feed_forward *job) {
    bool few = job->tokens <= GPU_FEW_TOKENS;
    if (job->shared_gate) {
        struct gpu_matmul matmul =
            router_matmul(cuda, job->shared_gate, &job->routed, job->tokens, 1, job->shared_gates);
        gpu_gemv(&cuda->queue, &matmul);
    }
    for (int64_t first = 0; first < job->tokens; first += cuda->extents.slice) {
        struct gpu_matmul matmul = gate_up_matmul(cuda, job, first);
        matmul.tokens = (int)min64(cuda->extents.slice, job->tokens - first);
        gate_up(cuda, job, job->mlp.of, few, matmul.tokens, job->shared_gate ? job->shared_gates + first : NULL,
                &matmul);
        matmul.target[0].out = job->out + first * job->routed.width;
        matmul.scale = job->scale;
        matmul.add = job->add;
        cuda_matmul(cuda, few, &matmul);
    }
}

void cuda_run_experts(struct cuda *cuda, const struct expert_round *round) {
    const struct feed_forward *job = round->job;
    bool few = job->tokens <= GPU_FEW_TOKENS;
    struct gpu_matmul matmul = gate_up_matmul(cuda, job, round->first);
    matmul.tokens = 1;
    matmul.choices = choices_from(&job->routed, round->first, round->tokens);
    matmul.choices.experts = round->table;
    matmul.choices.round = round->round;
    matmul.choices_settled = round->after_mlp;
    if (!few) {
        matmul.groups = cuda->scratch.groups;
        matmul.max_tiles = gpu_max_tiles(&matmul.choices, round->experts, round->pairs);
        gpu_group(&cuda->queue, &matmul.choices, &matmul.groups);
    }
    gate_up(cuda, job, job->experts.of, few, (int)round->pairs, NULL, &matmul);
    cuda_matmul(cuda, few, &matmul);
    gpu_combine(&cuda->queue, &matmul.choices, matmul.groups.row_of, cuda->scratch.expert_outputs,
                (int)job->routed.width, job->scale, job->out + round->first * job->routed.width, job->add);
}

/* Each round has some of the experts, for all tokens. So an expert's weights are read once, and fill larger tiles. */
static void run_rounds_of_experts(struct cuda *cuda, struct expert_round round) {
    struct feed_forward job = *round.job;
    struct gpu_choices choices = choices_from(&job.routed, 0, job.tokens);
    struct gpu_expert *table = cuda_round_table(cuda);
    int64_t pairs = job.tokens * min64(choices.top_k, round.experts);
    choices.experts = round.table;
    round = (struct expert_round){.job = &job,
                                  .table = table,
                                  .experts = round.experts,
                                  .tokens = job.tokens,
                                  .pairs = min64(pairs, cuda->scratch.round_rows)};
    gpu_assign_rounds(&cuda->queue, &choices, (int)round.pairs, table);
    for (; round.round < min64(gpu_max_rounds(pairs, round.pairs), round.experts); round.round++) {
        cuda_run_experts(cuda, &round);
        job.add = true;
    }
}

void cuda_feed_forward(struct backend *backend, const struct feed_forward *job) {
    struct cuda *cuda = cuda_of(backend);
    const struct routing *routing = job->routed.routing;
    struct feed_forward rest = *job;
    bool mlp = job->mlp.of[0];
    if (mlp) {
        run_mlp(cuda, job);
        rest.add = true;
    }
    int experts =
        cuda->d->layer[job->layer].drafts ? routing->experts : cuda->experts->on_device[job->layer][cuda->device];
    /* A graph must also serve the experts that come here after it was captured. */
    bool may_have_experts = cuda->recording ? expert_layer_uses(cuda->experts, job->layer, cuda->device)
                                            : experts > 0 || job->miss_share.parts;
    if (!may_have_experts || !job->experts.of[0]) {
        if (!rest.add)
            gpu_note(&cuda->queue, cudaMemsetAsync(job->out, 0, job->tokens * job->routed.width * sizeof *job->out,
                                                   cuda->queue.stream));
        return;
    }
    struct expert_round round = {.job = &rest,
                                 .table = cuda->scratch.experts + expert_row(cuda->d, job->layer),
                                 .experts = cuda->recording ? routing->experts : experts,
                                 .after_mlp = mlp};
    int64_t slice = cuda->scratch.round_rows / routing->top_k;
    if (job->tokens > slice && cuda->scratch.round_rows < (int64_t)routing->experts * GPU_LARGE_TILE)
        return run_rounds_of_experts(cuda, round);
    if (job->miss_share.parts) {
        struct gpu_choices choices = choices_from(&job->routed, 0, job->tokens);
        choices.experts = round.table;
        round.table = cuda_fetch_misses(cuda, job, choices);
        round.after_mlp = false;
    }
    for (; round.first < job->tokens; round.first += round.tokens) {
        round.tokens = (int)min64(slice, job->tokens - round.first);
        round.pairs = (int64_t)round.tokens * routing->top_k;
        cuda_run_experts(cuda, &round);
    }
}

void cuda_take_counts(struct backend *backend, uint64_t *counts) {
    struct cuda *cuda = cuda_of(backend);
    struct gpu_queue *queue = &cuda->queue;
    int64_t experts = cuda->d->routing.experts, bytes = experts * (int64_t)sizeof *counts;
    for (int layer = 0; layer < description_all_layers(cuda->d); layer++) {
        if (!layer_experts(cuda->d, layer) || cuda->plan->layer[layer].feed_forward != cuda->device) continue;
        unsigned long long *on_gpu = cuda->scratch.counts + layer * experts;
        gpu_note(queue, cudaMemcpyAsync(cuda->pinned_counts, on_gpu, bytes, cudaMemcpyDeviceToHost, queue->stream));
        gpu_note(queue, cudaMemsetAsync(on_gpu, 0, bytes, queue->stream));
        if (!gpu_note(queue, cudaStreamSynchronize(queue->stream))) return;
        for (int e = 0; e < experts; e++) counts[layer * experts + e] += cuda->pinned_counts[e];
    }
}
