/* Cuts a long pass's sequence into chunks. Between two, the state waits in the slot where it will end, or in that of a
 * checkpoint which is saved there. */
#include "daemon/model/model.h"

struct batch_sequence long_pass_chunk(const struct capacity *capacity, const struct batch_sequence *whole, int chunk,
                                      struct state_save *saves) {
    struct batch_sequence part = *whole;
    int tokens = capacity_chunk_tokens(capacity, whole->count), first = chunk * tokens;
    part.tokens += first;
    part.position += first;
    part.count = (int)min64(tokens, whole->count - first);
    part.outputs = (int)min64(max64(first + part.count - (whole->count - whole->outputs), 0), part.count);
    if (!whole->save_count) return part;

    int32_t last_slot = whole->saves[whole->save_count - 1].slot;
    int end = part.position + part.count;
    if (chunk) part.state = last_slot;
    part.saves = saves;
    part.save_count = 0;
    for (const struct state_save *save = whole->saves; save < whole->saves + whole->save_count; save++) {
        if (save->end == part.position) part.state = save->slot;
        if (save->end > part.position && save->end <= end) saves[part.save_count++] = *save;
    }
    if (!part.save_count || saves[part.save_count - 1].end < end)
        saves[part.save_count++] = (struct state_save){end, last_slot};
    return part;
}
