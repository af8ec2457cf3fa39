/* The operations of a whole warp: shuffles and votes. The last lane to arrive works for all. */
#include "tests/emulator/grid.h"

namespace emulator {
namespace {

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

} // namespace emulator
