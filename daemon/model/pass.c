/* Runs one program on every device's thread, and waits for other devices without missing a failure. */
#include <math.h>
#include <sched.h>
#include <time.h>

#include "daemon/backend/spin.h"
#include "daemon/model/gpu_threads.h"
#include "daemon/model/vram_cache.h"
#include "daemon/store/disk.h"
#include "daemon/store/ngram_rows.h"
#include "proto/support/clock.h"

/* A decode step's waits are shorter than this, and spin throughout. */
#define SPIN_SECONDS 0.003
/* Then a thread sleeps for a part of the time that it has waited, up to a limit. */
#define DOZE_FRACTION 0.01
#define MAX_DOZE_SECONDS 200e-6

/* Notes a failure of the GPUs that this thread may use now, and says whether any of them still has work. */
static bool check_gpus(const struct pass *pass) {
    struct model *model = pass->model;
    struct error repeated; /* a backend keeps its error, and tells the engine's thread later */
    bool busy = false, on_host = pass->self == DEVICE_HOST;
    unsigned devices = on_host ? ~gpu_threads_busy(model->threads) : 1U << pass->self;
    for (int gpu = 1; gpu < pass->plan->devices; gpu++)
        if (devices >> gpu & 1 && model->backend[gpu] &&
            !model->gpu->check(model->backend[gpu], &busy, on_host ? &model->error : &repeated))
            atomic_store(&model->failed, true);
    return busy;
}

bool pass_pause(const struct pass *pass, struct pass_wait *wait) {
    const struct gpu_threads *threads = pass->model->threads;
    bool yields = gpu_threads_share_cores(threads) && gpu_threads_busy(threads);
    if (yields)
        sched_yield();
    else
        spin_pause();
    if (!yields && ++wait->turns % 64) return true;
    double now = clock_seconds();
    if (wait->began == 0) wait->began = now;
    if (now - wait->began < SPIN_SECONDS) return true;
    check_gpus(pass);
    nanosleep(&(struct timespec){.tv_nsec = (long)(1e9 * fmin(DOZE_FRACTION * (now - wait->began), MAX_DOZE_SECONDS))},
              NULL);
    return !atomic_load(&pass->model->failed);
}

/* After a failure, a thread may be blocked in a launch behind a kernel that waits for a message. */
static void join_threads(const struct pass *pass) {
    for (struct pass_wait wait = {0}; gpu_threads_busy(pass->model->threads);)
        if (!pass_pause(pass, &wait)) transfer_release(pass->model);
}

/* Among several GPUs, one may be waiting for another that has failed, so the host blocks on none. */
static void await_gpus(const struct pass *pass) {
    struct model *model = pass->model;
    for (struct pass_wait wait = {0}; check_gpus(pass) && !atomic_load(&model->failed);) {
        if (model->gpu_backends[1])
            pass_pause(pass, &wait);
        else if (!model->gpu->finish(model->gpu_backends[0], &model->error))
            atomic_store(&model->failed, true);
        else
            return;
    }
}

/* After a read has failed, the pass has gone on without those experts or rows, so that no GPU is left waiting. */
static bool check_reads(const struct model_setup *setup, struct error *error) {
    bool had_rows = !setup->ngram_rows || ngram_rows_check(setup->ngram_rows, error);
    return (!setup->disk || disk_check(setup->disk, error)) && had_rows;
}

bool pass_settle(struct model *model) {
    if (!atomic_load(&model->failed) && !vram_pool_settle(model, &model->error)) atomic_store(&model->failed, true);
    return !atomic_load(&model->failed);
}

bool pass_run(struct model *model, pass_program program, void *context, struct error *error) {
    struct pass *pass = &model->pass;
    if (pass_settle(model)) {
        if (model->threads) gpu_threads_start(model->threads, pass, program, context);
        program(pass, context);
    }
    if (model->threads) {
        join_threads(pass);
        if (model->vram_cache && !pass->streams && model->plan->head != DEVICE_HOST) vram_cache_rank(model);
        await_gpus(pass);
        gpu_threads_expect(model->threads);
    }
    if (!atomic_load(&model->failed)) return check_reads(&model->setup, error);
    transfer_release(model);
    return fail(error, "%s", model->error.message[0] ? model->error.message : "the pass was interrupted");
}
