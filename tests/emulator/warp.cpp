/* The operations of a whole warp: shuffles, votes and the tensor cores. The last lane to arrive works for all. */
#include "tests/emulator/access.h"
#include "tests/emulator/grid.h"

#include <mma.h>

namespace emulator {
namespace {

constexpr int TILE = 16;

template <typename Record>
Record &record_of(void *const records[], int lane) {
    return *static_cast<Record *>(records[lane]);
}

template <typename Record, typename Visit>
void each_record(void *const records[], unsigned lanes, Visit visit) {
    for (; lanes; lanes &= lanes - 1) visit(record_of<Record>(records, __builtin_ctz(lanes)), __builtin_ctz(lanes));
}

struct Exchange {
    uint32_t given;
    int source_lane;
    uint32_t taken;
};

void do_shuffle(void *const records[], unsigned lanes) {
    each_record<Exchange>(records, lanes, [&](Exchange &own, int) {
        own.taken = lanes >> own.source_lane & 1 ? record_of<Exchange>(records, own.source_lane).given : POISON;
    });
}

void do_ballot(void *const records[], unsigned lanes) {
    unsigned votes = 0;
    each_record<Exchange>(records, lanes, [&](Exchange &own, int lane) { votes |= own.given << lane; });
    each_record<Exchange>(records, lanes, [&](Exchange &own, int) { own.taken = votes; });
}

/* Where a lane's element of an accumulator lies, as row * TILE + column. */
int position(int lane, int element) {
    return ((lane * Accumulator::num_elements + element) * 77 + 13) % (TILE * TILE);
}

void need_whole_warp(unsigned lanes) {
    if (lanes != ~0U) fail_in_kernel("a wmma operation needs all 32 lanes, and has %#x", lanes);
}

/* A load or store of a fragment. */
template <typename Fragment, typename Element>
struct Transfer {
    Fragment *fragment;
    Element *memory;
    unsigned stride;
    bool by_columns;

    Element &at(size_t row, size_t column) const {
        return memory[by_columns ? column * stride + row : row * stride + column];
    }

    static const Transfer &checked(void *const records[], unsigned lanes, bool writes) {
        need_whole_warp(lanes);
        const auto &first = record_of<Transfer>(records, 0);
        each_record<Transfer>(records, lanes, [&](const Transfer &own, int lane) {
            if (own.memory != first.memory || own.stride != first.stride || own.by_columns != first.by_columns)
                fail_in_kernel("lanes 0 and %d give a wmma load or store different arguments", lane);
        });
        if (reinterpret_cast<uintptr_t>(first.memory) % 32)
            fail_in_kernel("the address %p of a wmma load or store is not a multiple of 32",
                           static_cast<const void *>(first.memory));
        if (first.stride * sizeof(Element) % 16)
            fail_in_kernel("the ldm %u of a wmma load or store is not a multiple of 16 bytes", first.stride);
        check_access(first.memory, (size_t{first.stride} * (TILE - 1) + TILE) * sizeof(Element), writes);
        return first;
    }
};

using OperandLoad = Transfer<Operand, const __half>;
using SumsLoad = Transfer<Accumulator, const float>;
using SumsStore = Transfer<const Accumulator, float>;

const float *widened_halves() {
    static const float *const table = [] {
        auto *values = new float[1 << 16];
        for (int bits = 0; bits < 1 << 16; bits++) values[bits] = half_to_float(bits);
        return values;
    }();
    return table;
}

void do_load_operand(void *const records[], unsigned lanes) {
    const OperandLoad load = OperandLoad::checked(records, lanes, false);
    const float *widened = widened_halves();
    for (int row = 0; row < TILE; row++)
        for (int column = 0; column < TILE; column++)
            load.fragment->opaque[row][column] = widened[load.at(row, column).opaque_bits];
}

template <typename Record, typename Visit>
void each_sum(void *const records[], Visit visit) {
    each_record<Record>(records, ~0U, [&](const Record &own, int lane) {
        for (int i = 0; i < Accumulator::num_elements; i++)
            visit(own, i, position(lane, i) / TILE, position(lane, i) % TILE);
    });
}

void do_load_sums(void *const records[], unsigned lanes) {
    SumsLoad::checked(records, lanes, false);
    each_sum<SumsLoad>(
        records, [](const SumsLoad &own, int i, int row, int column) { own.fragment->x[i] = own.at(row, column); });
}

void do_store_sums(void *const records[], unsigned lanes) {
    SumsStore::checked(records, lanes, true);
    each_sum<SumsStore>(
        records, [](const SumsStore &own, int i, int row, int column) { own.at(row, column) = own.fragment->x[i]; });
}

struct Product {
    Accumulator *result;
    const Operand *a, *b;
    const Accumulator *addend;
};

void do_multiply(void *const records[], unsigned lanes) {
    need_whole_warp(lanes);
    const auto &first = record_of<Product>(records, 0);
    float sums[TILE][TILE];
    for (int row = 0; row < TILE; row++) {
        float line[TILE] = {};
        for (int k = 0; k < TILE; k++)
#pragma GCC unroll 16
            for (int column = 0; column < TILE; column++)
                line[column] += first.a->opaque[row][k] * first.b->opaque[k][column];
        memcpy(sums[row], line, sizeof line);
    }
    each_sum<Product>(records, [&](const Product &own, int i, int row, int column) {
        own.result->x[i] = own.addend->x[i] + sums[row][column];
    });
}

} // namespace

void meet_warp(unsigned mask) {
    meet_warp(
        mask, [](void *const *, unsigned) {}, nullptr);
}

uint32_t shuffle(unsigned mask, uint32_t value, int source_lane) {
    Exchange exchange{value, source_lane, 0};
    meet_warp(mask, do_shuffle, &exchange);
    return exchange.taken;
}

unsigned ballot(unsigned mask, bool vote) {
    Exchange exchange{vote, 0, 0};
    meet_warp(mask, do_ballot, &exchange);
    return exchange.taken;
}

void load_operand(Operand &operand, const __half *memory, unsigned stride, bool by_columns) {
    OperandLoad load{&operand, memory, stride, by_columns};
    meet_warp(~0U, do_load_operand, &load);
}

void load_accumulator(Accumulator &sums, const float *memory, unsigned stride, bool by_columns) {
    SumsLoad load{&sums, memory, stride, by_columns};
    meet_warp(~0U, do_load_sums, &load);
}

void store_accumulator(float *memory, const Accumulator &sums, unsigned stride, bool by_columns) {
    SumsStore store{&sums, memory, stride, by_columns};
    meet_warp(~0U, do_store_sums, &store);
}

void multiply_accumulate(Accumulator &result, const Operand &a, const Operand &b, const Accumulator &addend) {
    Product product{&result, &a, &b, &addend};
    meet_warp(~0U, do_multiply, &product);
}

} // namespace emulator
