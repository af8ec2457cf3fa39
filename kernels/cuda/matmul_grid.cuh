/* How the targets of a matmul are dealt to launches, and to their blocks. */
#pragma once

#include "kernels/cuda/launch.cuh"

/* Calls function(part, variant) for each run of targets whose types have one variant_of(type), and so one kernel. */
template <typename Variant, typename Function>
void for_each_variant(const gpu_matmul &matmul, Variant variant_of, Function function) {
    for (int first = 0; first < matmul.targets;) {
        gpu_matmul part = matmul;
        auto variant = variant_of(matmul.target[first].type);
        part.first_matrix += first;
        for (part.targets = 0; first < matmul.targets && variant_of(matmul.target[first].type) == variant; first++)
            part.target[part.targets++] = matmul.target[first];
        function(part, variant);
    }
}

/* The targets of a matmul lie one after another along a grid, in blocks of `height` rows. */
inline int64_t target_blocks(const gpu_matmul &matmul, int height) {
    int64_t blocks = 0;
    for (int i = 0; i < matmul.targets; i++) blocks += ceil_div(matmul.target[i].rows, height);
    return blocks;
}

struct TargetRows {
    int target, first;
};

DEVICE_FUNCTION TargetRows find_target(const gpu_matmul &matmul, int block, int height) {
    TargetRows found = {0, block * height};
    while (found.first >= matmul.target[found.target].rows)
        found.first -= (matmul.target[found.target++].rows + height - 1) & -height;
    return found;
}
