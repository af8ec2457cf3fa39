/* What the backends tell the planner: their workspaces' sizes, and the shapes that the GPU kernels take. */
#include "daemon/backend/sizing.h"

#include <inttypes.h>
#include <sys/param.h>

#include "daemon/backend/cpu/scratch.h"
#include "daemon/backend/gpu_scratch.h"

enum { WIDTH_UNIT = 8, MAX_ROPE_VALUES = 256, MAX_HEAD_VALUES = 512, MAX_EXPERTS = 2048 };

static bool check_width(const char *name, int64_t width, struct error *error) {
    return width % WIDTH_UNIT == 0 ||
           fail(error, "its %s is %" PRId64 ", and the GPU kernels need a multiple of %d", name, width, WIDTH_UNIT);
}

static bool check_max(const char *name, int width, int max, struct error *error) {
    return width <= max || fail(error, "its %s is %d, and the GPU kernels take at most %d", name, width, max);
}

static bool check_gated_delta_net(const struct delta_shape *delta, struct error *error) {
    return check_width("linear_key_head_dim", delta->key_dim, error) &&
           check_width("linear_value_head_dim", delta->value_dim, error) &&
           check_max("linear head size", MAX(delta->key_dim, delta->value_dim), GPU_DELTA_VALUES, error) &&
           check_max("linear_conv_kernel_dim", delta->taps, GPU_DELTA_TAPS, error);
}

static bool check_indexer(const struct indexer_shape *index, struct error *error) {
    return check_width("index_head_dim", index->dim, error) &&
           check_max("index_head_dim", index->dim, GPU_INDEX_VALUES, error) &&
           check_max("index_n_heads", index->heads, gpu_index_heads(index->dim), error);
}

static bool check_attention(const struct layer *layer, struct error *error) {
    const struct mixer_config *m = &layer->mixer;
    bool ok = check_width("key head size", m->key_dim, error) && check_width("value head size", m->value_dim, error) &&
              check_width("o_lora_rank", m->output_rank, error) && check_width("q_lora_rank", m->q_rank, error) &&
              check_indexer(&m->index, error);
    if (!m->kv_rank)
        return ok && check_max("head size", MAX(m->key_dim, m->value_dim), MAX_HEAD_VALUES, error) &&
               check_max("head size", layer->needs.entry_dim, GPU_ENTRY_VALUES, error);
    return ok && check_width("kv_lora_rank", m->kv_rank, error) &&
           check_width("qk_rope_head_dim", m->rope->dims, error) &&
           check_max("qk_rope_head_dim", m->rope->dims, MAX_ROPE_VALUES, error) &&
           check_max("kv_lora_rank", m->kv_rank, MAX_HEAD_VALUES, error);
}

static bool check_layer(const struct layer *layer, struct error *error) {
    const struct weight *down = layer->of[W_DOWN], *expert_down = layer->of[W_EXPERT_DOWN];
    return (layer_is_recurrent(layer) ? check_gated_delta_net(&layer->mixer.delta, error)
                                      : check_attention(layer, error)) &&
           (!down || check_width("feed-forward width", down->cols, error)) &&
           (!expert_down || check_width("expert width", expert_down->cols, error));
}

static bool gpu_supports(const struct description *d, struct error *error) {
    bool ok = check_width("hidden size", d->hidden, error) &&
              check_max(d->streams.rank ? "hc_count" : "hc_mult", d->streams.count, GPU_STREAMS, error) &&
              check_width("hc_lowrank", d->streams.rank, error) &&
              check_width("n-gram embedding size", ngram_width(d->ngram), error) &&
              check_max("number of experts", d->routing.experts, MAX_EXPERTS, error);
    if (ok && d->drafter) return gpu_supports(d->drafter, error); /* which has all the layers */
    for (int layer = 0; ok && layer < description_all_layers(d); layer++) ok = check_layer(&d->layer[layer], error);
    return ok;
}

const struct backend_sizing cpu_and_cuda_sizing = {cpu_workspace_bytes, gpu_workspace_bytes, gpu_supports};
