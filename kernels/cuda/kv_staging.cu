/* Copies KV rows between pinned RAM and their staging in VRAM. Whoever sets a page's or a row's mark copies it, so each
 * crosses the bus once, however many tokens and sequences want it. */
#include "kernels/cuda/kv_staging.h"
#include "kernels/cuda/launch.cuh"

namespace {
constexpr int THREADS = 256, AT_ONCE = 4;

/* `lanes` consecutive threads, which copy together. */
struct Copier {
    const gpu_kv_staging &job;
    int lanes;
    bool to_ram;

    template <typename Piece>
    DEVICE_FUNCTION void copy_pieces(const uint8_t *from, uint8_t *to, int bytes) const {
        constexpr int PIECE = sizeof(Piece);
        in_batches<AT_ONCE>(
            thread_index() % lanes * PIECE, bytes, lanes * PIECE,
            [&](int at) { return __ldcv(&as<const Piece>(from + at)); },
            [&](int at, Piece piece) { as<Piece>(to + at) = piece; });
    }

    DEVICE_FUNCTION void copy_head(const staged_part &part, staged_span span, int head) const {
        int64_t at = part.offset + head * part.head_bytes +
                     (span.first / part.ratio - span.first / LIST_PAGE * LIST_PAGE / part.ratio) * part.row_bytes;
        uint8_t *ram = job.ram + (span.slot * job.ram_pitch + at),
                *staged = job.staged + (span.slot * job.staged_pitch + at);
        int bytes = static_cast<int>(staged_span_bytes(&part, span));
        if ((at | bytes) % sizeof(uint4))
            copy_pieces<uint2>(to_ram ? staged : ram, to_ram ? ram : staged, bytes);
        else
            copy_pieces<uint4>(to_ram ? staged : ram, to_ram ? ram : staged, bytes);
    }

    DEVICE_FUNCTION void copy(const staged_part &part, staged_span span) const {
#pragma unroll 1
        for (int head = 0; head < part.heads; head++) copy_head(part, span, head);
    }
};

/* A block takes one entry of the page tables at a time. */
__global__ void __launch_bounds__(THREADS) stage_pages(const __grid_constant__ gpu_kv_staging job) {
    __shared__ uint32_t found;
    await_earlier_kernels();
    int end = staged_tables_end(&job);
    for (int entry = job.step.first_page[0] + static_cast<int>(blockIdx.x); entry < end;
         entry += static_cast<int>(gridDim.x)) {
        staged_span span = {};
        staged_level level = staged_page_wanted(&job, entry, &span);
        if (level == STAGED_NOTHING) continue;
        uint32_t *marks = staged_marks(&job, span.slot), stamp = staged_stamp(&job, level);
        if (thread_index() == 0) found = atomicMax(marks, stamp);
        __syncthreads();
        uint32_t before = found;
        __syncthreads();
        if (before < staged_stamp(&job, STAGED_MARKS))
            for (int word = 1 + thread_index(); word < job.mark_words; word += block_threads()) marks[word] = 0;
#pragma unroll 1
        for (int part = 0; part < STAGED_PARTS; part++)
            if (staged_gains(&job, before, stamp, part)) Copier{job, block_threads(), false}.copy(job.part[part], span);
    }
}

/* The grid is tokens' lists by parts of a list. A lane marks one row, and the warp copies those that were new. */
__global__ void __launch_bounds__(THREADS) stage_selected(const __grid_constant__ gpu_kv_staging job,
                                                          const __grid_constant__ gpu_attention attention, int lists) {
    await_earlier_kernels();
    int token = static_cast<int>(blockIdx.x) / lists, list = static_cast<int>(blockIdx.x) % lists;
    const int32_t *selected = attention.selected + list_selection_at(&attention.lists, token, lists, list);
    staged_span row = staged_selected_row(&job, &attention, token, selected,
                                          static_cast<int>(blockIdx.y) * block_threads() + thread_index());
    bool is_new = false;
    if (row.slot >= 0) {
        uint32_t *mark = staged_row_mark(&job, row, list), bit = 1U << row.first % 32;
        is_new = !(__ldcg(mark) & bit) && !(atomicOr(mark, bit) & bit);
    }
    Copier warp = {job, WARP, false};
    for (unsigned left = __ballot_sync(ALL_LANES, is_new); left; left &= left - 1) {
        int lane = __ffs(static_cast<int>(left)) - 1, position = __shfl_sync(ALL_LANES, row.first, lane);
        staged_span span = {__shfl_sync(ALL_LANES, row.slot, lane), position, position + 1};
#pragma unroll 1
        for (int part = PART_KEYS; part <= PART_VALUES; part++)
#pragma unroll 1
            for (int head = list; head < job.part[part].heads; head += lists)
                warp.copy_head(job.part[part], span, head);
    }
}

/* A warp is a token. */
__global__ void __launch_bounds__(THREADS) write_back_rows(const __grid_constant__ gpu_kv_staging job) {
    await_earlier_kernels();
    int token = (static_cast<int>(blockIdx.x) * block_threads() + thread_index()) / WARP;
    if (token >= job.tokens) return;
    staged_span row = staged_position(&job.step, token, job.step.position[token]);
#pragma unroll 1
    for (int part = 0; row.slot >= 0 && part < STAGED_PARTS; part++) Copier{job, WARP, true}.copy(job.part[part], row);
}

int64_t threads_for(int64_t count) {
    return min64(round_up(count, WARP), THREADS);
}
} // namespace

void gpu_stage_pages(gpu_queue *queue, const gpu_kv_staging *job, int64_t pages) {
    launch(queue, stage_pages, dim3(min64(pages, 2L * queue->multiprocessors)),
           threads_for(ceil_div(job->staged_pitch, AT_ONCE * sizeof(uint4))), 0, *job);
}

void gpu_stage_selected(gpu_queue *queue, const gpu_kv_staging *job, const gpu_attention *attention) {
    int lists = attention->lists.per_head ? attention->heads.kv_heads : 1,
        places = staged_list_places(&attention->lists);
    launch(queue, stage_selected, dim3(attention->runs * lists, ceil_div(places, THREADS)), threads_for(places), 0,
           *job, *attention, lists);
}

void gpu_write_back_rows(gpu_queue *queue, const gpu_kv_staging *job) {
    int64_t lanes = int64_t{job->tokens} * WARP;
    launch(queue, write_back_rows, dim3(ceil_div(lanes, THREADS)), threads_for(lanes), 0, *job);
}
