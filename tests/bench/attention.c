/* Times one core's attention at depth, for published shapes of heads and each instruction set, in turns.
 *
 * Decode is one token over keys that no CPU cache holds, beside a plain read of as many bytes. Prefill is as many
 * tokens as one call takes. */
#include <stdio.h>

#include "kernels/cpu/dispatch.h"
#include "tests/bench/cold_memory.h"
#include "tests/unit/noise.h"

enum { DEPTH = 8192, PAGES = DEPTH / ATTENTION_PAGE, MAX_DIM = 576, MAX_TABLES = 8, TRIES = 7 };

/* `heads` query heads share a KV head. In MLA a value is the start of its key. */
static const struct shape {
    const char *name;
    int heads, key_dim, value_dim;
    bool is_mla;
} SHAPES[] = {
    {"Granite 3.1", 2, 64, 64, false},   {"gpt-oss", 8, 64, 64, false},    {"Mixtral", 4, 128, 128, false},
    {"Qwen3-30B", 8, 128, 128, false},   {"GLM-4.7", 12, 128, 128, false}, {"Qwen3.5", 8, 256, 256, false},
    {"DeepSeek-V3", 32, 576, 512, true},
};

static uint8_t *pool;

/* For one call. Each reads the next part of the pool. */
static double seconds_to_attend(const struct cpu_kernels *kernels, const struct shape *shape, int tokens) {
    static float queries[ATTENTION_ROWS * MAX_DIM], outputs[ATTENTION_ROWS * MAX_DIM];
    static int32_t pages[PAGES];
    static int64_t next;
    int64_t key_bytes = 2L * shape->key_dim, value_bytes = shape->is_mla ? 0 : 2L * shape->value_dim;
    int64_t page_bytes = ATTENTION_PAGE * (key_bytes + value_bytes), calls = tokens > 1 ? 4 : 16;
    for (int i = 0; i < tokens * shape->heads * shape->key_dim; i++) queries[i] = 4 * noise_float();
    struct attention a = {.tokens = tokens,
                          .heads = shape->heads,
                          .key_dim = shape->key_dim,
                          .value_dim = shape->value_dim,
                          .scale = 1 / sqrtf((float)shape->key_dim),
                          .queries = {queries, (int64_t)shape->heads * shape->key_dim, shape->key_dim},
                          .type = CACHE_F16,
                          .keys = pool,
                          .values = pool + (shape->is_mla ? 0 : ATTENTION_PAGE * key_bytes),
                          .pages = pages,
                          .page_stride = page_bytes,
                          .key_stride = key_bytes,
                          .value_stride = shape->is_mla ? key_bytes : value_bytes,
                          .end_key = DEPTH,
                          .position = DEPTH - tokens,
                          .outputs = {outputs, (int64_t)shape->heads * shape->value_dim, shape->value_dim},
                          .scratch = aligned_bytes(4 * attention_scratch_floats(shape->key_dim, shape->value_dim))};
    double start = clock_seconds();
    for (int64_t call = 0; call < calls; call++) {
        /* Other heads lie between a head's pages. */
        for (int i = 0; i < PAGES; i++) pages[i] = (int32_t)((next += 9) % (COLD_BYTES / page_bytes - 1));
        kernels->attend(&a);
    }
    double seconds = (clock_seconds() - start) / (double)calls;
    free(a.scratch);
    return seconds;
}

/* With an argument, only the tables whose names end in it. */
int main(int count, char **arguments) {
    static struct attention_timing { double read, decode, prefill; } timings[COUNT_OF(SHAPES)][MAX_TABLES];
    pool = (uint8_t *)cold_memory();
    noise_cache_rows(CACHE_F16, pool, 1, 1 << 19);
    for (int64_t at = 1 << 20; at < COLD_BYTES; at += 1 << 20) memcpy(pool + at, pool, 1 << 20);
    for (int try = 0; try < TRIES; try++)
        for (int k = 1; cpu_kernels_at(k); k++) {
            const char *found = count > 1 ? strstr(cpu_kernels_at(k)->name, arguments[1]) : NULL;
            if (count > 1 && (!found || found[strlen(arguments[1])])) continue;
            double read = seconds_to_read((const char *)pool);
            for (int s = 0; s < COUNT_OF(SHAPES); s++) {
                struct attention_timing *t = &timings[s][k];
                keep_min(&t->read, read);
                keep_min(&t->decode, seconds_to_attend(cpu_kernels_at(k), SHAPES + s, 1));
                keep_min(&t->prefill,
                         seconds_to_attend(cpu_kernels_at(k), SHAPES + s, ATTENTION_ROWS / SHAPES[s].heads));
            }
        }
    printf("%-34s %11s %10s %14s\n", "", "decode GB/s", "of a read", "prefill GOP/s");
    for (int s = 0; s < COUNT_OF(SHAPES); s++)
        for (int k = 1; cpu_kernels_at(k); k++) {
            const struct shape *shape = SHAPES + s;
            const struct attention_timing *t = &timings[s][k];
            if (t->read == 0) continue;
            int rows = ATTENTION_ROWS / shape->heads * shape->heads;
            double rate = 2.0 * DEPTH * (shape->key_dim + (shape->is_mla ? 0 : shape->value_dim)) / t->decode;
            printf("%-12s %-21s %11.1f %10.2f %14.0f\n", shape->name, cpu_kernels_at(k)->name, rate / 1e9,
                   rate * t->read / COLD_BYTES, 2e-9 * DEPTH * rows * (shape->key_dim + shape->value_dim) / t->prefill);
        }
    return 0;
}
