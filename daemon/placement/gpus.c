/* Which GPUs a plan may use, and how much of each. */
#include "daemon/placement/gpus.h"

#include <sys/param.h>

#include "proto/support/log.h"

enum {
    CONTEXT_BYTES = 512 << 20, /* a CUDA context; a GPU's free bytes are already net of it */
    DRIVER_BYTES = 192 << 20,  /* what the driver takes later: graphs, and rounding */
    OTHERS_BYTES = 1 << 30,    /* for a display or another program to grow into, unless --vram says what to take */
};

/* The overhead takes at most a quarter, so that a budget too small for a context still says how much to allocate. */
static struct gpu_budget budget(int64_t supply, int64_t overhead) {
    return (struct gpu_budget){supply, MIN(overhead, supply / 4)};
}

static struct gpu_budget budget_of_gpu(const struct placement_request *request, bool simulate, int g) {
    const struct placement_options *options = &request->options;
    struct gpu_budget found = budget(request->gpu_offers[g].free_bytes, DRIVER_BYTES);
    if (!options->vram_count && request->gpu_offers[g].shared)
        return budget(MAX(found.supply - OTHERS_BYTES, 0), DRIVER_BYTES);
    if (!options->vram_count) return found;
    struct gpu_budget asked = budget(options->vram[options->vram_count > 1 ? g : 0], CONTEXT_BYTES + DRIVER_BYTES);
    return simulate || asked.supply - asked.overhead < found.supply - found.overhead ? asked : found;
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
    if (problem->gpus && !request->backends->gpu_supports(request->description, &reason)) {
        if (request->options.gpus != GPUS_ALL)
            return fail(error, "this model cannot run on GPUs: %s; use --gpus 0", reason.message);
        log_warning("the CPU runs this model: %s", reason.message);
        problem->gpus = 0;
    }
    for (int g = 0; g < problem->gpus; g++) problem->gpu[g] = budget_of_gpu(request, simulate, g);
    return true;
}
