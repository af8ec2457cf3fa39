/* Which GPUs a plan may use, and how much of each. */
#include "daemon/placement/gpus.h"

#include <inttypes.h>
#include <sys/param.h>

#include "kernels/cuda/types.h"
#include "proto/support/log.h"

enum {
    CONTEXT_BYTES = 512 << 20, /* a CUDA context; a GPU's free bytes are already net of it */
    DRIVER_BYTES = 192 << 20,  /* what the driver takes later: graphs, kernels loaded on first use, rounding */
    WIDTH_UNIT = 8,
    MAX_ROPE_VALUES = 256,
    MAX_HEAD_VALUES = 512,
    MAX_EXPERTS = 2048,
};

/* The overhead takes at most a quarter, so that a budget too small for a context still says how much to allocate. */
static struct gpu_budget budget(int64_t supply, int64_t overhead) {
    return (struct gpu_budget){supply, MIN(overhead, supply / 4)};
}

static struct gpu_budget budget_of_gpu(const struct placement_request *request, bool simulate, int g) {
    const struct placement_options *options = &request->options;
    struct gpu_budget found = budget(request->gpu_offers[g].free_bytes, DRIVER_BYTES);
    if (!options->vram_count) return found;
    struct gpu_budget asked = budget(options->vram[options->vram_count > 1 ? g : 0], CONTEXT_BYTES + DRIVER_BYTES);
    return simulate || asked.supply - asked.overhead < found.supply - found.overhead ? asked : found;
}

static bool check_width(const char *name, int64_t width, struct error *error) {
    return width % WIDTH_UNIT == 0 ||
           fail(error, "its %s is %" PRId64 ", and the GPU kernels need a multiple of %d", name, width, WIDTH_UNIT);
}

static bool check_most(const char *name, int width, int most, struct error *error) {
    return width <= most || fail(error, "its %s is %d, and the GPU kernels take at most %d", name, width, most);
}

static bool check_optional_parts(const struct description *d, struct error *error) {
    return check_width("linear_key_head_dim", d->delta.key_dim, error) &&
           check_width("linear_value_head_dim", d->delta.value_dim, error) &&
           check_most("linear head size", MAX(d->delta.key_dim, d->delta.value_dim), GPU_DELTA_VALUES, error) &&
           check_most("linear_conv_kernel_dim", d->delta.taps, GPU_DELTA_TAPS, error) &&
           check_width("index_head_dim", d->index.dim, error) &&
           check_most("index_head_dim", d->index.dim, GPU_INDEX_VALUES, error) &&
           check_most("index_n_heads", d->index.heads, GPU_INDEX_HEADS, error) &&

           check_most("hc_mult", d->streams.count, GPU_STREAMS, error);
}

static bool check_mixer(const struct mixer_config *m, struct error *error) {
    bool ok = check_width("key head size", m->key_dim, error) && check_width("value head size", m->value_dim, error) &&
              check_width("o_lora_rank", m->output_rank, error);
    if (m->kind == MIXER_MLA)
        ok = ok && check_width("q_lora_rank", m->q_rank, error) && check_width("kv_lora_rank", m->kv_rank, error) &&
             check_width("qk_rope_head_dim", m->rope->dims, error) &&
             check_most("qk_rope_head_dim", m->rope->dims, MAX_ROPE_VALUES, error) &&
             check_most("kv_lora_rank", m->kv_rank, MAX_HEAD_VALUES, error);
    else if (m->kind == MIXER_COMPRESSED)
        ok = ok && check_width("q_lora_rank", m->q_rank, error) &&
             check_most("head size", m->key_dim, GPU_ENTRY_VALUES, error);
    else
        ok = ok && check_most("head size", MAX(m->key_dim, m->value_dim), MAX_HEAD_VALUES, error);
    return ok;
}

static bool check_shapes(const struct description *d, struct error *error) {
    bool ok = check_width("hidden size", d->hidden, error);
    for (int layer = 0; ok && layer < description_all_layers(d); layer++)
        ok = check_mixer(layer_mixer(d, layer), error);
    ok =
        ok && check_optional_parts(d, error) && check_most("number of experts", d->routing.experts, MAX_EXPERTS, error);
    for (int w = 0; ok && w < d->weight_count; w++) {
        if (d->weights[w].role == W_DOWN) ok = check_width("feed-forward width", d->weights[w].cols, error);
        if (d->weights[w].role == W_EXPERT_DOWN) ok = check_width("expert width", d->weights[w].cols, error);
    }
    return ok;
}

/* `ruled` is the number that the rules need. */
static bool count_gpus(const struct placement_request *request, bool simulate, int ruled, int *gpus,
                       struct error *error) {
    const struct placement_options *options = &request->options;
    int sizes = options->vram_count, found = request->gpu_count;
    simulate = simulate && sizes;
    if (options->gpus == GPUS_ALL) {
        int described = sizes > 1 ? sizes : MAX(MAX(found, ruled), 1);
        *gpus = simulate ? described : MIN(described, found);
        return true;
    }
    *gpus = options->gpus;
    if (*gpus > MAX_GPUS) return fail(error, "--gpus %d is too many; kmoe uses at most %d", *gpus, MAX_GPUS);
    if (*gpus && sizes > 1 && sizes != *gpus)
        return fail(error, "--vram gives %d sizes for --gpus %d; give one size for all GPUs, or one for each", sizes,
                    *gpus);
    if (*gpus > found && !simulate)
        return fail(error,
                    "--gpus %d asks for more than the %d usable in this machine; lower it or, with --plan, describe "
                    "the GPUs by --vram",
                    *gpus, found);
    return true;
}

bool gpus_choose(const struct placement_request *request, bool simulate, struct problem *problem, struct error *error) {
    if (!count_gpus(request, simulate, problem->pins->gpus, &problem->gpus, error)) return false;
    struct error reason;
    if (problem->gpus && !check_shapes(request->description, &reason)) {
        if (request->options.gpus != GPUS_ALL)
            return fail(error, "this model cannot run on GPUs: %s; use --gpus 0", reason.message);
        log_warning("the CPU runs this model: %s", reason.message);
        problem->gpus = 0;
    }
    for (int g = 0; g < problem->gpus; g++) problem->gpu[g] = budget_of_gpu(request, simulate, g);
    return true;
}
