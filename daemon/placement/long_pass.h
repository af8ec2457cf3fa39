/* The memory of a long pass: more tokens of one prompt than a chunk, which go through the model layer by layer, so that
 * a streamed expert crosses the bus once for them all. On the host alone it is one chunk, which replies can interrupt.
 */
#pragma once

#include "daemon/placement/workspace.h"

enum { MAX_LONG_PASS_TOKENS = 32768, MAX_LONG_PASS_CHUNKS = 64 };

/* Replaces those of a device's activations that one chunk must keep while others run. */
void long_pass_take_rows(struct arena *arena, const struct description *description, const struct plan *plan,
                         int device, int64_t tokens, struct activations *activations);
int64_t long_pass_rows_bytes(const struct description *description, const struct plan *plan, int device,
                             int64_t tokens);
/* The most that any device's rows can take in the longest pass. */
int64_t long_pass_max_rows_bytes(const struct description *description, const struct capacity *capacity);

/* The longest pass that the GPUs' pools have room for, in a candidate plan. */
int long_pass_tokens_in_vram(const struct description *description, const struct plan *plan);

/* Sets capacity.long_pass in a plan that is otherwise complete, and adds to the host's workspace. That comes from
 * `host_memory`, since --ram bounds only the weights. `max_pinned` is as in placement_options. */
void long_pass_plan(const struct description *description, int64_t host_memory, int64_t max_pinned, struct plan *plan);
