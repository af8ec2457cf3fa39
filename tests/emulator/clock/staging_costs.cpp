/* The prices of the kernels that stage KV pages: the bytes that their marks call for. A dry run sets only the marks,
 * and makes the indexer's selections up. */
#include "kernels/cuda/kv_staging.h"
#include "tests/emulator/clock/turns.h"

#include <algorithm>

using namespace emulator;

namespace {

/* Goes through a kernel's work, sets the marks, and returns the bytes. */
using Marking = std::function<int64_t(const gpu_kv_staging &)>;

Price fetching(const gpu_kv_staging &job, const Marking &mark) {
    auto work = [=] {
        int slots = 0;
        for (int entry = job.step.first_page[0]; entry < staged_tables_end(&job); entry++)
            slots = std::max(slots, -job.step.page_map.places[job.step.pages[entry]]);
        std::vector<uint32_t> copy(job.marks, staged_marks(&job, slots));
        gpu_kv_staging trial = job;
        if (!machine().dry) trial.marks = copy.data();
        auto bytes = static_cast<double>(mark(trial));
        return Demand{bytes, 0, 0, bytes};
    };
    return Price(work);
}

int64_t mark_pages(const gpu_kv_staging &job) {
    int64_t bytes = 0;
    for (int entry = job.step.first_page[0]; entry < staged_tables_end(&job); entry++) {
        staged_span span = {};
        staged_level level = staged_page_wanted(&job, entry, &span);
        if (level == STAGED_NOTHING) continue;
        uint32_t *marks = staged_marks(&job, span.slot), stamp = staged_stamp(&job, level);
        if (*marks < staged_stamp(&job, STAGED_MARKS)) std::fill(marks + 1, marks + job.mark_words, 0);
        for (int part = 0; part < STAGED_PARTS; part++)
            if (job.part[part].heads && staged_gains(&job, *marks, stamp, part))
                bytes += job.part[part].heads * staged_span_bytes(&job.part[part], span);
        *marks = std::max(*marks, stamp);
    }
    return bytes;
}

/* Each place holds a random choice, which lasts for `lifetime` tokens. The places take turns to change. */
void make_up_selection(const key_lists &lists, int position, int list, std::vector<int32_t> &selected) {
    static const double kept = number_setting("KMOE_EMULATE_SELECTION_KEPT", "0", 1);
    static const int lifetime = static_cast<int>(lround(1 / std::max(1 - kept, 1e-6)));
    for (int place = 0, age = position % lifetime; place < lists.top_k;
         place++, age = age + 1 < lifetime ? age + 1 : 0) {
        int born = std::max(position - age, 0);
        uint64_t bits = (static_cast<uint64_t>(born) << 32 | (list * lists.top_k + place)) * 0x9E3779B97F4A7C15;
        selected[place] = static_cast<int32_t>(Random{bits ^ bits >> 32}.below(list_choices(&lists, born)));
    }
}

int64_t mark_selected(const gpu_kv_staging &job, const gpu_attention &attention) {
    const key_lists &lists = attention.lists;
    int count = lists.per_head ? attention.heads.kv_heads : 1;
    int64_t rows = 0, row_bytes = 0;
    for (int part : {PART_KEYS, PART_VALUES}) row_bytes += job.part[part].heads / count * job.part[part].row_bytes;
    std::vector<int32_t> made_up(lists.top_k);
    for (int token = 0; token < attention.runs; token++)
        for (int list = 0; list < count; list++) {
            const int32_t *selected = attention.selected + list_selection_at(&lists, token, count, list);
            if (machine().dry) {
                make_up_selection(lists, attention.heads.step.position[token], list, made_up);
                selected = made_up.data();
            }
            for (int place = 0; place < staged_list_places(&lists); place++) {
                staged_span row = staged_selected_row(&job, &attention, token, selected, place);
                if (row.slot < 0) continue;
                uint32_t *mark = staged_row_mark(&job, row, list), bit = 1U << row.first % 32;
                rows += !(*mark & bit);
                *mark |= bit;
            }
        }
    return rows * row_bytes;
}

} // namespace

extern "C" {

WRAPPED(void, gpu_stage_pages)(gpu_queue *queue, const gpu_kv_staging *job, int64_t pages) {
    Price price = fetching(*job, mark_pages);
    gpu_stage_pages(queue, job, pages);
}

WRAPPED(void, gpu_stage_selected)(gpu_queue *queue, const gpu_kv_staging *job, const gpu_attention *attention) {
    Price price = fetching(*job, [a = *attention](const gpu_kv_staging &j) { return mark_selected(j, a); });
    gpu_stage_selected(queue, job, attention);
}

WRAPPED(void, gpu_write_back_rows)(gpu_queue *queue, const gpu_kv_staging *job) {
    Price price([j = *job] {
        Demand work;
        for (int token = 0; token < j.tokens; token++) {
            staged_span row = staged_position(&j.step, token, j.step.position[token]);
            for (const staged_part &part : j.part)
                if (row.slot >= 0 && part.heads)
                    work.to_host_bytes += static_cast<double>(part.heads * staged_span_bytes(&part, row));
        }
        return work;
    });
    gpu_write_back_rows(queue, job);
}
}
