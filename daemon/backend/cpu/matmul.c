/* Matmul on the CPU: encoding their inputs once, and sharing out their rows. */
#include "daemon/backend/cpu/state.h"

/* The most rows times tokens in one task, so that a pass can be cut short. Each task reads all the inputs. */
enum { TASK_OUTPUTS = 1 << 19 };
/* A head with more weights than this is shared out by rows. */
enum { HEAD_PART_WEIGHTS = 1 << 19 };

void cpu_want_input(const struct cpu *cpu, struct inputs *inputs, const struct weight *weight, int tokens) {
    inputs->wanted[cpu_input_form(cpu->kernels, weight->type, tokens)] = true;
}

struct encoding {
    const struct cpu *cpu;
    const struct inputs *inputs;
};

/* A lone row is encoded while all other workers wait. It is in their CPU caches, as are the lines that it goes to. */
static void prefetch_operands(const struct cpu *cpu, const struct inputs *in) {
    cpu_prefetch_floats(in->rows, in->cols);
    cpu_prefetch_floats(in->norm, in->cols);
    for (int form = INPUT_F32 + 1; form < INPUT_FORM_COUNT; form++)
        if (in->wanted[form]) cpu_prefetch(cpu->scratch.inputs[form], input_bytes(form, in->cols));
}

static void encode_task(void *context, struct task task) {
    const struct cpu *cpu = ((const struct encoding *)context)->cpu;
    const struct inputs *in = ((const struct encoding *)context)->inputs;
    for (int64_t t = task.first; t < task.end; t++) {
        const float *row = in->rows + t * in->stride;
        if (in->tokens == 1) prefetch_operands(cpu, in);
        if (in->norm) {
            float *normed = in->wanted[INPUT_F32] ? (float *)cpu->scratch.inputs[INPUT_F32] + t * in->cols
                                                  : worker_scratch(cpu, task);
            cpu->kernels->rms_norm(row, in->norm, in->epsilon, normed, in->cols);
            row = normed;
        }
        for (int form = INPUT_F32 + 1; form < INPUT_FORM_COUNT; form++) {
            if (!in->wanted[form]) continue;
            char *encoded = (char *)cpu->scratch.inputs[form] + t * input_bytes(form, in->cols);
            if (in->order)
                cpu_encode_permuted(cpu, form, row, in->order, worker_scratch(cpu, task) + in->cols, encoded);
            else
                cpu->kernels->encode[form](row, encoded, in->cols);
        }
    }
}

void cpu_encode_inputs(struct cpu *cpu, const struct inputs *inputs) {
    if (inputs->norm || inputs->wanted[INPUT_BF16] || inputs->wanted[INPUT_NARROW] || inputs->wanted[INPUT_WIDE])
        cpu_for_rows(cpu, inputs->tokens, inputs->cols, encode_task, &(struct encoding){cpu, inputs});
}

struct matmul cpu_matmul(const struct cpu *cpu, const struct inputs *inputs, struct matrix matrix, int tokens) {
    enum input_form form = cpu_input_form(cpu->kernels, matrix.type, tokens);
    bool in_place = form == INPUT_F32 && !inputs->norm;
    return (struct matmul){.matrix = matrix,
                           .rows = matrix.rows,
                           .tokens = tokens,
                           .form = form,
                           .input = in_place ? inputs->rows : cpu->scratch.inputs[form],
                           .input_stride = input_bytes(form, in_place ? inputs->stride : inputs->cols),
                           .scale = 1};
}

struct projecting {
    const struct cpu *cpu;
    const struct projection *projection;
    struct inputs inputs;
};

static const struct piece *target_piece(const struct cpu *cpu, const struct projection_target *target, int shard) {
    return plan_pieces(cpu->setup.plan, target->weight, 0) + shard;
}

/* A unit is MATMUL_ROWS rows, and a shard's units run through its piece of each target in turn. */
static void project_task(void *context, struct task task) {
    const struct projecting *job = context;
    const struct cpu *cpu = job->cpu;
    int64_t start = 0;
    for (int i = 0; i < job->projection->count && !cpu_abandoned(cpu); i++) {
        const struct projection_target *target = &job->projection->target[i];
        const struct piece *piece = target_piece(cpu, target, task.shard);
        struct matmul matmul =
            cpu_matmul(cpu, &job->inputs, cpu_matrix(cpu, target->weight, piece), job->inputs.tokens);
        matmul.first_row = max64(task.first - start, 0) * MATMUL_ROWS;
        matmul.rows = min64((task.end - start) * MATMUL_ROWS, piece->rows) - matmul.first_row;
        start += ceil_div(piece->rows, MATMUL_ROWS);
        if (matmul.rows <= 0) continue;
        int64_t row = piece->first_row + matmul.first_row;
        matmul.output = target->out + row;
        matmul.output_stride = target->stride;
        matmul.scale = job->projection->scale;
        matmul.add = job->projection->add;
        cpu->kernels->matmul[matmul.form](&matmul);
        for (int t = 0; target->bias && t < matmul.tokens; t++)
            cpu->kernels->accumulate(cpu_vector(cpu, target->bias) + row, matmul.scale, matmul_output(&matmul, t),
                                     matmul.rows);
    }
}

/* Targets that take their inputs in one order. */
static void project_alike(struct cpu *cpu, const struct projection *p) {
    struct matrix first = cpu_head_matrix(cpu, p->target[0].weight, 0);
    struct projecting job = {cpu, p,
                             (struct inputs){.rows = p->input,
                                             .stride = p->input_stride,
                                             .cols = p->target[0].weight->cols,
                                             .tokens = p->tokens,
                                             .norm = cpu_vector(cpu, p->norm),
                                             .epsilon = p->epsilon,
                                             .order = p->target[0].weight->permuted ? &first : NULL}};
    for (int i = 0; i < p->count; i++) cpu_want_input(cpu, &job.inputs, p->target[i].weight, p->tokens);
    cpu_encode_inputs(cpu, &job.inputs);
    for (int shard = 0; shard < cpu->shards; shard++) {
        cpu->units[shard] = 0;
        for (int i = 0; i < p->count; i++)
            cpu->units[shard] += ceil_div(target_piece(cpu, &p->target[i], shard)->rows, MATMUL_ROWS);
    }
    pool_run_shards(cpu->pool, cpu->units, TASK_OUTPUTS / MATMUL_ROWS / p->tokens, project_task, &job);
}

static bool share_inputs(const struct cpu *cpu, const struct weight *a, const struct weight *b) {
    if (!a->permuted || !b->permuted) return a->permuted == b->permuted;
    struct matrix first = cpu_head_matrix(cpu, a, 0), second = cpu_head_matrix(cpu, b, 0);
    return matrices_share_order(&first, &second);
}

void cpu_project(struct backend *backend, const struct projection *p) {
    struct cpu *cpu = cpu_of(backend);
    struct projection alike = *p;
    for (int i = 0; i < p->count;) {
        alike.count = 0;
        do alike.target[alike.count++] = p->target[i++];
        while (i < p->count && share_inputs(cpu, alike.target[0].weight, p->target[i].weight));
        project_alike(cpu, &alike);
    }
}

static int head_shard(const struct cpu *cpu, const struct weight *weight, int head) {
    const struct piece *pieces = plan_pieces(cpu->setup.plan, weight, head);
    int shard = 0;
    while (!pieces[shard].rows || !pieces[shard].cols) shard++;
    return shard;
}

struct matrix cpu_head_matrix(const struct cpu *cpu, const struct weight *weight, int head) {
    return cpu_matrix(cpu, weight, plan_pieces(cpu->setup.plan, weight, head) + head_shard(cpu, weight, head));
}

void cpu_for_heads(struct cpu *cpu, const struct weight *weight, int64_t parts, int64_t max, task_function function,
                   void *context) {
    for (int shard = 0; shard < cpu->shards; shard++) cpu->units[shard] = 0;
    for (int head = 0; head < weight->count; head++) {
        int64_t shard = head_shard(cpu, weight, head);
        cpu->heads[shard * cpu->extents.heads + cpu->units[shard]++] = head;
    }
    for (int shard = 0; shard < cpu->shards; shard++) cpu->units[shard] *= parts;
    pool_run_shards(cpu->pool, cpu->units, max, function, context);
}

struct head_projecting {
    const struct cpu *cpu;
    const struct weight *weight;
    struct head_rows in, out;
    int tokens;
    int64_t parts, part_rows;
};

static void project_heads_task(void *context, struct task task) {
    const struct head_projecting *job = context;
    const struct cpu *cpu = job->cpu;
    enum input_form form = cpu_input_form(cpu->kernels, job->weight->type, job->tokens);
    int64_t cols = job->weight->cols, stride = input_bytes(form, cols);
    char *encoded = (char *)worker_scratch(cpu, task);
    for (int64_t unit = task.first, end; unit < task.end; unit = end) {
        int64_t index = unit / job->parts, first_row = unit % job->parts * job->part_rows;
        end = min64((index + 1) * job->parts, task.end);
        int64_t count = min64((end - unit) * job->part_rows, job->weight->rows - first_row);
        int head = cpu_task_head(cpu, task, index);
        const void *next =
            end < task.end ? cpu_head_matrix(cpu, job->weight, cpu_task_head(cpu, task, index + 1)).panels : NULL;
        for (int64_t first = 0; first < job->tokens; first += HOST_BATCH) {
            int tokens = (int)min64(HOST_BATCH, job->tokens - first);
            const float *rows = job->in.values + first * job->in.token_stride + head * job->in.head_stride;
            for (int64_t t = 0; t < tokens; t++)
                cpu->kernels->encode[form](rows + t * job->in.token_stride, encoded + t * stride, cols);
            cpu->kernels->matmul[form](&(struct matmul){.matrix = cpu_head_matrix(cpu, job->weight, head),
                                                        .first_row = first_row,
                                                        .rows = count,
                                                        .tokens = tokens,
                                                        .form = form,
                                                        .input = encoded,
                                                        .input_stride = stride,
                                                        .output = job->out.values + first * job->out.token_stride +
                                                                  head * job->out.head_stride + first_row,
                                                        .output_stride = job->out.token_stride,
                                                        .scale = 1,
                                                        .next = next});
        }
    }
}

void cpu_project_heads(struct backend *backend, const struct weight *weight, struct head_rows in, struct head_rows out,
                       int tokens) {
    struct cpu *cpu = cpu_of(backend);
    int64_t part_rows = round_up(ceil_div(HEAD_PART_WEIGHTS, weight->cols), MATMUL_ROWS);
    int64_t parts = ceil_div(weight->rows, part_rows);
    cpu_for_heads(cpu, weight, parts, weight->count * parts, project_heads_task,
                  &(struct head_projecting){cpu, weight, in, out, tokens, parts, part_rows});
}
