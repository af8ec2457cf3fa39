/* Pins the store for the GPUs' copies, on a thread of its own, while the daemon serves. */
#pragma once

#include "daemon/backend/gpu.h"
#include "daemon/store/store.h"

struct pinning;

/* For a plan whose `pinned` is not 0. Each range of the store becomes read-only once it is pinned, or cannot be. */
struct pinning *pinning_start(const struct gpu_module *gpu, const struct plan *plan, struct store *store,
                              struct error *error);

/* The rest take NULL too. One thread calls them. */

/* These two go around each pass. The driver holds up other calls while it pins, and may wait for a kernel that waits
 * for one of those. */
void pinning_pause(struct pinning *pinning);
void pinning_resume(struct pinning *pinning);

/* Returns once there is nothing more to pin. */
void pinning_finish(struct pinning *pinning);

/* Unpins. No copy from the store may be under way. */
void pinning_destroy(struct pinning *pinning);
