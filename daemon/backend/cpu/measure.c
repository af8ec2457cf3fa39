/* Runs the matmul kernels on the workers, over made-up weights that are too large for the caches. */
#include "daemon/backend/cpu/measure.h"

#include <errno.h>
#include <math.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "daemon/backend/cpu/pool.h"
#include "kernels/formats/panel.h"
#include "proto/support/clock.h"
#include "proto/support/kernel_files.h"
#include "proto/support/size.h"

enum {
    COLS = 2048,
    TASK_ROWS = 256,
    PREFILL_TOKENS = 64, /* about what an expert gets from a chunk */
    WORKER_BYTES = 24 << 20,
    MIN_BYTES = 512 << 20,
    FILL_UNIT = 2 << 20,
    PATTERN_BYTES = 4096,
    WINDOWS = 4, /* a try reads one of so many parts of the weights, so the next finds none of its own cached */
    TRIES = 6,
    MAX_CPUS = 8192,
};
static const double TRY_SECONDS = 0.004, MAX_RATE_SECONDS = 0.06;
static const double DISTURBING_SHARE = 0.15; /* of the workers' time, taken by other programs */

struct matmul_timing {
    const struct cpu_kernels *kernels;
    struct pool *pool;
    int shards, threads;
    int64_t *units; /* [shards] */
    char *weights;  /* [shards][shard_bytes] */
    int64_t shard_bytes;
    float *outputs; /* [threads][PREFILL_TOKENS][TASK_ROWS] */
    float *row;     /* [COLS] */
    char *inputs;   /* [PREFILL_TOKENS] rows, in the form that the running try takes */
    int window;
    enum weight_type type;
    int tokens;
};

/* Its first writer is a worker of its shard, so a page is on that shard's node. Whatever kind of scale these bytes are
 * read as, it is finite and not subnormal. */
static void fill_task(void *context, struct task task) {
    const struct matmul_timing *t = context;
    uint8_t pattern[PATTERN_BYTES];
    unsigned seed = 1;
    for (int i = 0; i < PATTERN_BYTES; i++) pattern[i] = 0x30 + rand_r(&seed) % 16;
    for (int64_t at = task.first * FILL_UNIT; at < task.end * FILL_UNIT; at += PATTERN_BYTES)
        memcpy(t->weights + task.shard * t->shard_bytes + at, pattern, PATTERN_BYTES);
}

static int64_t window_rows(const struct matmul_timing *t) {
    return t->shard_bytes / WINDOWS / matrix_bytes(t->type, MATMUL_ROWS, COLS) * MATMUL_ROWS;
}

static void matmul_task(void *context, struct task task) {
    const struct matmul_timing *t = context;
    const char *panels = t->weights + task.shard * t->shard_bytes + t->window * (t->shard_bytes / WINDOWS);
    enum input_form form = cpu_input_form(t->kernels, t->type, t->tokens);
    for (int64_t row = task.first * MATMUL_ROWS, end = task.end * MATMUL_ROWS; row < end; row += TASK_ROWS)
        t->kernels->matmul[form](&(struct matmul){
            .matrix = {panels, t->type, window_rows(t), COLS, 0},
            .first_row = row,
            .rows = min64(TASK_ROWS, end - row),
            .tokens = t->tokens,
            .form = form,
            .input = t->inputs,
            .input_stride = input_bytes(form, COLS),
            .output = t->outputs + (int64_t)task.worker * PREFILL_TOKENS * TASK_ROWS,
            .output_stride = TASK_ROWS,
            .scale = 1,
            .next = row + TASK_ROWS < end ? panels + matrix_bytes(t->type, row + TASK_ROWS, COLS) : NULL});
}

static void run_on_shards(struct matmul_timing *t, int64_t units, task_function function) {
    for (int shard = 0; shard < t->shards; shard++) t->units[shard] = units;
    pool_run_shards(t->pool, t->units, units, function, t);
}

/* Rows a second, in the best try. The first is short, and sizes the others. */
static double row_rate(struct matmul_timing *t, enum weight_type type, int tokens) {
    t->type = type;
    t->tokens = tokens;
    enum input_form form = cpu_input_form(t->kernels, type, tokens);
    for (int token = 0; token < tokens; token++)
        t->kernels->encode[form](t->row, t->inputs + token * input_bytes(form, COLS), COLS);
    double best = 0, rate = 0, deadline = clock_seconds() + MAX_RATE_SECONDS;
    for (int try = 0; try <= TRIES && (try < 2 || clock_seconds() < deadline); try++) {
        int64_t units =
            max64((int64_t)(rate * TRY_SECONDS) / t->shards / MATMUL_ROWS, 4 * ceil_div(t->threads, t->shards));
        units = min64(units, window_rows(t) / MATMUL_ROWS);
        t->window = (t->window + 1) % WINDOWS;
        double start = clock_seconds();
        run_on_shards(t, units, matmul_task);
        rate = fmax(rate, (double)(t->shards * units * MATMUL_ROWS) / fmax(clock_seconds() - start, 1e-7));
        if (try) best = fmax(best, rate);
    }
    return best;
}

static double decode_rate(struct matmul_timing *t, enum weight_type type) {
    return row_rate(t, type, 1) * (double)matrix_bytes(type, MATMUL_ROWS, COLS) / MATMUL_ROWS;
}

/* The processors' time that this machine has spent on anything but this process, or has lost to its hypervisor. */
static double others_seconds(void) {
    enum { IDLE = 3, IO_WAIT, COLUMNS = 8 };
    char line[256] = "";
    FILE *file = kernel_file_open("/proc", "stat");
    char *next = file && fgets(line, sizeof line, file) ? line + strlen("cpu") : line;
    if (file) fclose(file);
    double ticks = 0;
    for (int column = 0; column < COLUMNS; column++) {
        double value = strtod(next, &next);
        if (column != IDLE && column != IO_WAIT) ticks += value;
    }
    return ticks / (double)sysconf(_SC_CLK_TCK) - (double)clock() / CLOCKS_PER_SEC;
}

static void measure(struct matmul_timing *t, const bool *types, struct rates *rates, bool *disturbed) {
    for (int i = 0; i < COLS; i++) t->row[i] = sinf((float)i);
    run_on_shards(t, t->shard_bytes / FILL_UNIT, fill_task);
    double start = clock_seconds(), others = others_seconds();
    rates->ram = decode_rate(t, TYPE_F32);
    for (int type = 0; type < TYPE_ID_LIMIT; type++) {
        if (!types[type]) continue;
        rates->cpu[type] =
            (struct cpu_rate){decode_rate(t, type), row_rate(t, type, PREFILL_TOKENS) * 2 * PREFILL_TOKENS * COLS};
        rates->ram = fmax(rates->ram, rates->cpu[type].bytes);
    }
    *disturbed = others_seconds() - others > DISTURBING_SHARE * t->threads * (clock_seconds() - start);
}

bool cpu_measure_rates(const struct host_threads *host, const struct cpu_kernels *kernels,
                       const bool types[TYPE_ID_LIMIT], struct rates *rates, bool *disturbed, struct error *error) {
    int threads = host->workers.count;
    int64_t wanted = min64(max64((int64_t)threads * WORKER_BYTES, MIN_BYTES), host->memory / 4);
    struct matmul_timing t = {.kernels = kernels,
                              .shards = host->shards,
                              .threads = threads,
                              .shard_bytes = max64(wanted / host->shards / FILL_UNIT, 1) * FILL_UNIT};
    int64_t weights = t.shards * t.shard_bytes, inputs = PREFILL_TOKENS * input_bytes(INPUT_F32, COLS);
    int64_t floats = (int64_t)threads * PREFILL_TOKENS * TASK_ROWS + COLS;
    int64_t bytes = weights + inputs + 4 * floats + t.shards * (int64_t)sizeof *t.units;
    t.weights = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (t.weights == MAP_FAILED) return fail(error, "cannot map %s: %s", size_format(bytes).text, strerror(errno));
    madvise(t.weights, bytes, MADV_HUGEPAGE);
    t.inputs = t.weights + weights;
    t.row = (float *)(t.inputs + inputs);
    t.outputs = t.row + COLS;
    t.units = (int64_t *)(t.row + floats);

    cpu_set_t allowed[MAX_CPUS / CPU_SETSIZE];
    bool known = sched_getaffinity(0, sizeof allowed, allowed) == 0;
    t.pool = pool_create(&host->workers, t.shards, error);
    bool started = t.pool;
    if (started) measure(&t, types, rates, disturbed);
    pool_destroy(t.pool);
    if (known) sched_setaffinity(0, sizeof allowed, allowed);
    munmap(t.weights, bytes);
    return started;
}
