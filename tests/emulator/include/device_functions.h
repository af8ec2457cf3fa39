/* The variables and intrinsics of device code. */
#pragma once

#include "vector_types.h"

#include <limits.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#pragma GCC visibility push(hidden)
extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;
constexpr int warpSize = 32;

namespace emulator {
extern int running_architecture; /* as __CUDA_ARCH__ */

void meet_block(int line);
void meet_warp(unsigned mask);
uint32_t shuffle(unsigned mask, uint32_t value, int source_lane);
unsigned ballot(unsigned mask, bool vote);
void sleep_thread();
void fence_system();

template <typename To, typename From>
inline To bit_cast(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(static_cast<void *>(&to), &from, sizeof to);
    return to;
}

inline int lane() {
    return static_cast<int>((threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % warpSize);
}

template <typename T>
inline T shuffle_as(unsigned mask, T value, int source_lane) {
    return bit_cast<T>(shuffle(mask, bit_cast<uint32_t>(value), source_lane));
}
} // namespace emulator

void cudaGridDependencySynchronize();
void cudaTriggerProgrammaticLaunchCompletion();
#pragma GCC visibility pop

inline void __syncthreads(int line = __builtin_LINE()) {
    emulator::meet_block(line);
}

inline void __syncwarp(unsigned mask = ~0U) {
    emulator::meet_warp(mask);
}

inline void __nanosleep(unsigned /*nanoseconds*/) {
    emulator::sleep_thread();
}

inline void __threadfence() {
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
}

inline void __threadfence_system() {
    emulator::fence_system();
}

inline unsigned __ballot_sync(unsigned mask, int predicate) {
    return emulator::ballot(mask, predicate != 0);
}

template <typename T>
inline T __shfl_sync(unsigned mask, T value, int source, int width = warpSize) {
    return emulator::shuffle_as(mask, value, (emulator::lane() & -width) | (source & (width - 1)));
}

/* A lane may read from an earlier group of `width` lanes, but gets its own value in place of a later group's. */
template <typename T>
inline T __shfl_xor_sync(unsigned mask, T value, int bits, int width = warpSize) {
    int lane = emulator::lane(), source = lane ^ (bits & (warpSize - 1));
    return emulator::shuffle_as(mask, value, source > (lane | (width - 1)) ? lane : source);
}

template <typename T>
inline T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = warpSize) {
    int lane = emulator::lane(), source = lane + static_cast<int>(delta % warpSize);
    return emulator::shuffle_as(mask, value, source > (lane | (width - 1)) ? lane : source);
}

template <typename T>
inline T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = warpSize) {
    int lane = emulator::lane(), source = lane - static_cast<int>(delta % warpSize);
    return emulator::shuffle_as(mask, value, source < (lane & -width) ? lane : source);
}

template <typename T>
inline T __ldg(const T *address) {
    return *address;
}

template <typename T>
inline T __ldcg(const T *address) {
    return *address;
}

template <typename T>
inline T __ldcs(const T *address) {
    return *address;
}

template <typename T>
inline T __ldcv(const T *address) {
    return *address;
}

/* Threads take turns only at barriers, so a plain update is atomic among them. */
inline unsigned atomicOr(unsigned *address, unsigned value) {
    unsigned old = *address;
    *address = old | value;
    return old;
}

inline unsigned atomicMax(unsigned *address, unsigned value) {
    unsigned old = *address;
    *address = old < value ? value : old;
    return old;
}

#define EMULATOR_INTEGER_FUNCTIONS(type)                                                                               \
    inline type atomicAdd(type *address, type value) { /* NOLINT(bugprone-macro-parentheses) */                        \
        type old = *address;                                                                                           \
        __builtin_add_overflow(old, value, address);                                                                   \
        return old;                                                                                                    \
    }                                                                                                                  \
    EMULATOR_MIN_MAX(type)
#define EMULATOR_MIN_MAX(type)                                                                                         \
    inline type min(type a, type b) {                                                                                  \
        return a < b ? a : b;                                                                                          \
    }                                                                                                                  \
    inline type max(type a, type b) {                                                                                  \
        return a > b ? a : b;                                                                                          \
    }

EMULATOR_INTEGER_FUNCTIONS(int)
EMULATOR_INTEGER_FUNCTIONS(unsigned)
EMULATOR_INTEGER_FUNCTIONS(unsigned long long)
EMULATOR_MIN_MAX(long)
EMULATOR_MIN_MAX(unsigned long)
EMULATOR_MIN_MAX(long long)

inline float min(float a, float b) {
    return fminf(a, b);
}

inline float max(float a, float b) {
    return fmaxf(a, b);
}

inline int __dp4a(int a, int b, int sum) {
    auto product = [=](int shift) { return static_cast<int8_t>(a >> shift) * static_cast<int8_t>(b >> shift); };
    return static_cast<int>(static_cast<unsigned>(sum) + (product(0) + product(8) + product(16) + product(24)));
}

inline unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
    auto product = [=](int shift) { return (a >> shift & 0xFF) * (b >> shift & 0xFF); };
    return sum + product(0) + product(8) + product(16) + product(24);
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    uint64_t bytes = static_cast<uint64_t>(high) << 32 | low;
    auto pick = [=](int i) { return static_cast<unsigned>(bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i; };
    return pick(0) | pick(1) | pick(2) | pick(3);
}

inline int __popc(unsigned bits) {
    return __builtin_popcount(bits);
}

inline int __ffs(int bits) {
    return __builtin_ffs(bits);
}

/* glibc declares functions of these names, and does not export them. */
#define __expf(x) expf(x)
#define __logf(x) logf(x)

/* A finite number over a divisor above 2^126 gives 0. */
inline float __fdividef(float x, float y) {
    return fabsf(y) > 0x1p126F ? x * 0 : x / y;
}

inline float rsqrtf(float x) {
    return 1.0F / sqrtf(x);
}

/* Saturates, and gives 0 for NaN. */
inline int __float2int_rn(float x) {
    if (fabsf(x) < 0x1p31F) return static_cast<int>(rintf(x));
    return x > 0 ? INT_MAX : x < 0 ? INT_MIN : 0;
}

inline unsigned __float_as_uint(float x) {
    return emulator::bit_cast<unsigned>(x);
}

inline float __uint_as_float(unsigned x) {
    return emulator::bit_cast<float>(x);
}
