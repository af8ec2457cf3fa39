/* Times one core's matmuls for each weight type and instruction set, in turns.
 *
 * Decode is one token through weights that no cache holds, beside a plain read of the same bytes. Prefill is as many
 * tokens as an expert gets from a prompt of 512 in Qwen3-30B-A3B, and as a dense matrix gets. */
#include <stdio.h>

#include "kernels/cpu/dispatch.h"
#include "tests/bench/cold_memory.h"
#include "tests/unit/noise.h"

enum { ROWS = 768, COLS = 2048, MAX_TOKENS = 512, TRIES = 7 };

static char *pool;

/* For one matrix. Each try reads the next part of the weights, so that none is in a CPU cache. */
static double seconds_to_multiply(const struct cpu_kernels *kernels, enum weight_type type, int tokens) {
    static int64_t next;
    static float inputs[MAX_TOKENS * COLS], encoded[MAX_TOKENS * COLS], outputs[MAX_TOKENS * ROWS];
    int64_t bytes = matrix_bytes(type, ROWS, COLS), stored = COLD_BYTES / bytes,
            count = tokens > 1 ? 2048 / tokens : stored / 4;
    enum input_form form = cpu_input_form(kernels, type, tokens);
    struct matmul matmul = {.matrix = {.type = type, .rows = ROWS, .cols = COLS},
                            .rows = ROWS,
                            .tokens = tokens,
                            .form = form,
                            .input = encoded,
                            .input_stride = input_bytes(form, COLS),
                            .output = outputs,
                            .output_stride = ROWS,
                            .scale = 1};
    for (int i = 0; i < tokens * COLS; i++) inputs[i] = noise_float();
    kernels->encode[form](inputs, encoded, (int64_t)tokens * COLS);
    double start = clock_seconds();
    for (int64_t i = 0; i < count; i++) {
        matmul.matrix.panels = pool + next++ % stored * bytes;
        matmul.next = pool + next % stored * bytes;
        kernels->matmul[form](&matmul);
    }
    return (clock_seconds() - start) / (double)count;
}

enum { MAX_TABLES = 8 };
static const int TOKENS[] = {1, 32, MAX_TOKENS};

/* The shortest times so far. */
static struct timing { double read, matmul[COUNT_OF(TOKENS)]; } timings[TYPE_ID_LIMIT][MAX_TABLES];

static void time_type(enum weight_type type) {
    struct matrix matrix = noise_matrix(type, ROWS, COLS, 0);
    int64_t bytes = matrix_bytes(type, ROWS, COLS);
    for (int64_t at = 0; at + bytes <= COLD_BYTES; at += bytes) memcpy(pool + at, matrix.panels, bytes);
    free((void *)matrix.panels);
    for (int k = 1; cpu_kernels_at(k); k++) {
        keep_min(&timings[type][k].read, seconds_to_read(pool));
        for (int i = 0; i < COUNT_OF(TOKENS); i++)
            keep_min(&timings[type][k].matmul[i], seconds_to_multiply(cpu_kernels_at(k), type, TOKENS[i]));
    }
}

static void print_type(enum weight_type type) {
    for (int k = 1; cpu_kernels_at(k) && timings[type][k].read > 0; k++) {
        const struct timing *t = &timings[type][k];
        double rate = (double)matrix_bytes(type, ROWS, COLS) / t->matmul[0], operations = 2e-9 * ROWS * COLS;
        printf("%-10s %-17s %11.1f %10.2f %16.0f %17.0f\n", format_of(type)->name, cpu_kernels_at(k)->name, rate / 1e9,
               rate * t->read / COLD_BYTES, operations * TOKENS[1] / t->matmul[1],
               operations * TOKENS[2] / t->matmul[2]);
    }
}

/* With arguments, only the types that they name. A type's tries lie far apart, so that a busy spell spoils few. */
int main(int count, char **arguments) {
    pool = cold_memory();
    for (int try = 0; try < TRIES; try++)
        for (FOR_EACH_TYPE(type)) {
            bool wanted = count == 1;
            for (int i = 1; i < count; i++) wanted |= strcmp(arguments[i], format_of(type)->name) == 0;
            if (wanted) time_type(type);
        }
    printf("%-28s %11s %10s %16s %17s\n", "", "decode GB/s", "of a read", "32 tokens GOP/s", "512 tokens GOP/s");
    for (FOR_EACH_TYPE(type)) print_type(type);
    return 0;
}
