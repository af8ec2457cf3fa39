/* Times the CPU backend's operations, beside what this machine's limits would allow. */
#pragma once

#include "daemon/backend/cpu/cpu.h"
#include "daemon/backend/cpu/pool.h"

#define PROFILE_PARTS(X)                                                                                               \
    X(EMBEDDING, "embedding")                                                                                          \
    X(PROJECTIONS, "queries, keys, values")                                                                            \
    X(STORE, "RoPE and KV cache")                                                                                      \
    X(DELTA, "Gated DeltaNet")                                                                                         \
    X(SCAN, "indexer")                                                                                                 \
    X(HEADS, "MLA's heads")                                                                                            \
    X(ATTENTION, "attention")                                                                                          \
    X(OUTPUT, "attention's output")                                                                                    \
    X(STREAMS, "residual mixing")                                                                                      \
    X(ROUTER, "router")                                                                                                \
    X(DENSE, "dense layers")                                                                                           \
    X(EXPERTS, "experts")                                                                                              \
    X(HEAD, "head")

#define PROFILE_PART_ID(id, name) PART_##id,
enum profile_part { PROFILE_PARTS(PROFILE_PART_ID) PART_COUNT };

/* With all workers: bytes, and for each form multiply-adds, in a second. */
struct cpu_limits {
    double read, matmul[INPUT_FORM_COUNT];
};

struct reading {
    double seconds, bytes, multiplies;
    double min_seconds; /* for each matrix or cache, the longer of reading it and multiplying by it */
    struct pool_times pool;
};

struct cpu_profiler {
    struct cpu_limits limits;
    struct reading parts[PART_COUNT];
    double counting_seconds; /* which a run without the profiler does not spend */
};

/* Reads the weights, and multiplies in registers. It takes about a second. */
struct cpu_limits cpu_measure_limits(struct backend *backend);

/* From now on, the backend adds to this profiler. */
void cpu_profiler_start(struct backend *backend, struct cpu_profiler *profiler);
