/* Brings what a pass reads of one layer's KV pages in pinned RAM to VRAM, and takes the rows that it writes back.
 *
 * The staging has room for the layer's part of each slot, and marks say what is there. The kernels find pages and
 * selections as they run, so a CUDA graph can hold them. */
#pragma once

#include "kernels/cuda/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

/* How much of a page is staged beside its marked rows. Each level includes those before it. */
enum staged_level { STAGED_NOTHING, STAGED_MARKS, STAGED_INDEX, STAGED_WHOLE, STAGED_LEVELS };

/* Compressed KV entries count as keys. The inputs are those of struct compressor. */
enum staged_part_kind { PART_KEYS, PART_VALUES, PART_INDEX, PART_INPUTS, STAGED_PARTS };

/* For each head, a row for each `ratio` tokens of a page. Sizes are multiples of 8. */
struct staged_part {
    int64_t offset, row_bytes, head_bytes;
    int heads, ratio; /* no heads for a part that the layer lacks */
};

struct gpu_kv_staging {
    struct gpu_step step; /* as in gpu_heads; of its page map, only the table counts */
    int tokens;
    uint8_t *ram, *staged; /* the layer's part of slot 0; the first is pinned */
    int64_t ram_pitch, staged_pitch;
    struct staged_part part[STAGED_PARTS];

    /* [slots][mark_words]: STAGED_LEVELS * round + level, and then for each list of a token a bit for each position.
     * Marks of an earlier round are void. They start as zeros, and rounds count from 1. */
    uint32_t *marks, round;
    int mark_words;

    bool writes, scans;         /* what the layer does in this step */
    int attending;              /* of its tokens; the others only store their keys */
    struct indexer_shape index; /* without `top_k`, every token sees all keys */
    int ratio;
};

/* Before the layer: stages the pages that it adds to or sees whole, and of the others the indexer's keys. Rows that it
 * will write are left out. The step's page tables have at most `pages` entries. */
void gpu_stage_pages(struct gpu_queue *queue, const struct gpu_kv_staging *job, int64_t pages);
/* Before sparse attention: stages the keys and values in its lists that are not there yet. */
void gpu_stage_selected(struct gpu_queue *queue, const struct gpu_kv_staging *job,
                        const struct gpu_attention *attention);
/* After the layer: copies the tokens' rows to RAM. */
void gpu_write_back_rows(struct gpu_queue *queue, const struct gpu_kv_staging *job);

/* A sequence's positions from `first` to `end`, all in one page. The slot is negative if that is not in RAM. */
struct staged_span {
    int slot, first, end;
};

PORTABLE struct staged_span staged_position(const struct gpu_step *step, int token, int position) {
    struct staged_span span = {~step->page_map.places[step->pages[step->first_page[token] + position / LIST_PAGE]],
                               position, position + 1};
    return span;
}

/* Of one head. */
PORTABLE int64_t staged_span_bytes(const struct staged_part *part, struct staged_span span) {
    return (span.end / part->ratio - span.first / part->ratio) * part->row_bytes;
}

PORTABLE uint32_t *staged_marks(const struct gpu_kv_staging *job, int slot) {
    return job->marks + (int64_t)slot * job->mark_words;
}

PORTABLE uint32_t staged_stamp(const struct gpu_kv_staging *job, enum staged_level level) {
    return STAGED_LEVELS * job->round + level;
}

/* Whether a page that rises from one stamp to another gains this part. */
PORTABLE bool staged_gains(const struct gpu_kv_staging *job, uint32_t from, uint32_t to, int part) {
    uint32_t needed = staged_stamp(job, part == PART_INDEX ? STAGED_INDEX : STAGED_WHOLE);
    return from < needed && needed <= to;
}

/* The end of the step's page tables, which begin at first_page[0]. */
PORTABLE int staged_tables_end(const struct gpu_kv_staging *job) {
    return job->step.first_page[job->tokens - 1] + job->step.position[job->tokens - 1] / LIST_PAGE + 1;
}

/* The first token whose page table begins at this entry or later. */
PORTABLE int staged_token_from(const struct gpu_kv_staging *job, int entry) {
    int first = 0;
    for (int end = job->tokens, middle; first < end;)
        if (job->step.first_page[middle = (first + end) / 2] < entry)
            first = middle + 1;
        else
            end = middle;
    return first;
}

/* Whether a run from this position on takes its pages whole. Its later tokens select if its first one does. Where their
 * selections add up to many times all there is, hardly a page is left out, and whole pages cross the bus sooner. */
PORTABLE bool staged_run_sees_all(const struct gpu_kv_staging *job, int position, int tokens) {
    enum { MAX_SELECTIONS_OF_ENTRY = 16 };
    const struct indexer_shape *index = &job->index;
    if (!index->top_k || !indexer_selects(index, job->ratio, position)) return true;
    int64_t entries = position / (index->per_head ? index->block : job->ratio);
    return (int64_t)(tokens < job->attending ? tokens : job->attending) * index->top_k >
           MAX_SELECTIONS_OF_ENTRY * entries;
}

/* What is wanted of the page at an entry of the tables, which is then in `span`. */
PORTABLE enum staged_level staged_page_wanted(const struct gpu_kv_staging *job, int entry, struct staged_span *span) {
    span->slot = ~job->step.page_map.places[job->step.pages[entry]];
    if (span->slot < 0) return STAGED_NOTHING;
    int end = staged_token_from(job, entry + 1), table = job->step.first_page[end - 1];
    int first = staged_token_from(job, table), position = job->step.position[first];
    span->first = (entry - table) * LIST_PAGE;
    span->end = span->first + LIST_PAGE;
    /* An open entry is summed again from its tokens' inputs. */
    int open = job->part[PART_INPUTS].heads ? position - position % job->ratio : position;
    if (job->writes && span->end > open) {
        if (span->end > position) span->end = position > span->first ? position : span->first;
        return STAGED_WHOLE;
    }
    if (!job->attending) return STAGED_NOTHING;
    if (staged_run_sees_all(job, position, end - first)) return STAGED_WHOLE;
    return job->scans ? STAGED_INDEX : STAGED_MARKS;
}

/* The most places that staged_selected_row has for a list. */
PORTABLE int staged_list_places(const struct key_lists *lists) {
    return lists->block ? (lists->top_k + (lists->tail == TAIL_KEPT)) * lists->block : lists->top_k;
}

/* The row at a place of a token's selection; it has no slot if there is none to stage. An entry has the position of its
 * last token. The pages of a token that does not select are whole. */
PORTABLE struct staged_span staged_selected_row(const struct gpu_kv_staging *job, const struct gpu_attention *attention,
                                                int token, const int32_t *selected, int place) {
    const struct key_lists *lists = &attention->lists;
    struct key_list_token own = {attention->heads.step.position[token], NULL, NULL, selected};
    struct staged_span none = {-1, 0, 0};
    if (!list_is_selected(lists, own.position)) return none;
    if (place >= (lists->block ? list_length(lists, &own) : lists->top_k)) return none;
    int position = lists->block ? list_position(lists, &own, place) : (selected[place] + 1) * lists->ratio - 1;
    struct staged_span row = staged_position(&attention->heads.step, token, position);
    return row.slot < 0 || *staged_marks(job, row.slot) == staged_stamp(job, STAGED_WHOLE) ? none : row;
}

/* The word that has the row's mark, at bit row.first % 32. */
PORTABLE uint32_t *staged_row_mark(const struct gpu_kv_staging *job, struct staged_span row, int list) {
    return staged_marks(job, row.slot) + (1 + (list * LIST_PAGE + row.first % LIST_PAGE) / 32);
}

#ifdef __cplusplus
}
#endif
