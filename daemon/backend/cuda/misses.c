/* The uncached experts that a GPU reads over its link in decode. Its kernel finds an expert's slices in the store's
 * shards by a list in pinned RAM. */
#include "daemon/backend/cuda/cuda.h"
#include "kernels/cuda/expert_cache.h"

_Static_assert((MISS_SHARE_MAX_SHARDS + 2) * EXPERT_MATRICES <= GPU_MAX_SPANS, "with each one's trailer and bias");

struct span_list {
    struct gpu_expert_span *spans; /* NULL to count them */
    int count;
    int32_t end;
};

/* Only a matrix's last bytes may be less than a unit, and padding follows them in both places. */
static void list_span(struct cuda *cuda, struct store_span span, void *context) {
    struct span_list *list = context;
    int32_t units = (int32_t)ceil_div(span.bytes, GPU_SPAN_UNIT);
    list->end += units;
    if (list->spans)
        list->spans[list->count] = (struct gpu_expert_span){
            cuda->experts->store + span.offset, list->end, (int32_t)(span.to / GPU_SPAN_UNIT),
            span.width ? (int32_t)(span.width / GPU_SPAN_UNIT) : units, (int32_t)(span.pitch / GPU_SPAN_UNIT)};
    list->count++;
}

static struct span_list list_spans(struct cuda *cuda, int layer, int expert, struct gpu_expert_span *spans) {
    struct span_list list = {.spans = spans};
    if (expert_is_in_store(expert_lookup(cuda->experts, layer, expert)))
        cuda_visit_expert(cuda, layer, expert, list_span, &list);
    return list;
}

/* False if no more memory can be pinned. */
static bool list_layer(struct cuda *cuda, int layer) {
    struct cuda_layer *own = &cuda->layer[layer];
    int experts = cuda->d->routing.experts, max = 1;
    for (int e = 0; e < experts; e++) max = (int)max64(max, list_spans(cuda, layer, e, NULL).count);
    struct gpu_expert_span *spans;
    if (cudaHostAlloc((void **)&spans, sizeof *spans * experts * max, cudaHostAllocPortable | cudaHostAllocMapped)) {
        cudaGetLastError();
        return false;
    }
    own->miss_spans = spans, own->span_count = max;
    for (int e = 0; e < experts; e++, spans += max) {
        struct span_list list = list_spans(cuda, layer, e, spans);
        while (list.count < max) spans[list.count++] = (struct gpu_expert_span){.end = list.end};
    }
    return true;
}

/* A pass of a few tokens uses only the first rows of the experts' outputs, so the misses lie in the rest. */
static int64_t few_output_bytes(const struct cuda *cuda) {
    return round_up(4L * GPU_FEW_TOKENS * cuda->d->routing.top_k * cuda->d->hidden, PANEL_ALIGNMENT);
}

int cuda_open_misses(struct backend *backend, int layer) {
    struct cuda *cuda = cuda_of(backend);
    int64_t spare = 4 * cuda->scratch.round_rows * cuda->d->hidden - few_output_bytes(cuda);
    int64_t slots = min64(max64(spare, 0) / expert_gpu_bytes(cuda->d, layer, EXPERT_WEIGHTS), GPU_MAX_FETCH_PAIRS);
    if (!slots || GPU_FEW_TOKENS * cuda->d->routing.top_k > GPU_MAX_FETCH_PAIRS) return 0;
    return list_layer(cuda, layer) ? (int)slots : 0;
}

void cuda_close_misses(struct cuda *cuda) {
    for (int layer = 0; layer < description_all_layers(cuda->d); layer++)
        if (cuda->layer[layer].miss_spans) cudaFreeHost(cuda->layer[layer].miss_spans);
}

const struct gpu_expert *cuda_fetch_misses(struct cuda *cuda, const struct feed_forward *job,
                                           struct gpu_choices choices) {
    struct gpu_miss_fetch fetch = {.choices = choices,
                                   .share = job->miss_share,
                                   .spans = cuda->layer[job->layer].miss_spans,
                                   .span_count = cuda->layer[job->layer].span_count,
                                   .slots = (char *)cuda->scratch.expert_outputs + few_output_bytes(cuda),
                                   .table = cuda_round_table(cuda)};
    for (int m = 0; m <= EXPERT_WEIGHTS; m++) fetch.offsets[m] = expert_gpu_bytes(cuda->d, job->layer, m);
    gpu_fetch_misses(&cuda->queue, &fetch);
    return fetch.table;
}
