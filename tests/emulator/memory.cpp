/* Device memory and pinned host memory. */
#include "tests/emulator/memory.h"

#include "kernels/arithmetic.h"
#include "tests/emulator/stream.h"

#include <csignal>
#include <sys/mman.h>

namespace emulator {
namespace {

constexpr size_t SPACE_BYTES = size_t{1} << 38;
constexpr size_t GRANULE = size_t{1} << 16; /* a multiple of any page size */
constexpr size_t ALIGNMENT = 256;           /* all that cudaMalloc promises, so all that it gives here */

/* The addresses of all GPUs. None is handed out twice, so a pointer to freed memory stays wrong. */
char *space;
size_t space_used;
bool space_exposed;
struct sigaction earlier_handler;

std::map<uintptr_t, Region> &regions() {
    static auto *const all = new std::map<uintptr_t, Region>;
    return *all;
}

void add_region(const void *pointer, size_t bytes, int owner, bool registered) {
    auto start = reinterpret_cast<uintptr_t>(pointer);
    regions()[start] = {{start, bytes}, owner, registered};
}

const Region *region_starting_at(const void *pointer) {
    auto found = regions().find(reinterpret_cast<uintptr_t>(pointer));
    return found == regions().end() ? nullptr : &found->second;
}

void protect(char *start, size_t bytes, bool exposed) {
    if (mprotect(start, bytes, exposed ? PROT_READ | PROT_WRITE : PROT_NONE))
        fail("cannot map %zu bytes of device memory: %s", bytes, strerror(errno));
}

/* Any other fault happens again on return, and goes to the earlier handler. */
void explain_fault(int signal, siginfo_t *info, void * /*context*/) {
    if (in_device_space(reinterpret_cast<uintptr_t>(info->si_addr)))
        fail("host code touched device memory at %p", info->si_addr);
    sigaction(signal, &earlier_handler, nullptr);
}

void reserve_space() {
    void *mapping = mmap(nullptr, SPACE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED) fail("cannot reserve addresses for device memory: %s", strerror(errno));
    space = static_cast<char *>(mapping);
    madvise(space, SPACE_BYTES, MADV_HUGEPAGE); /* fewer pages to protect */
    struct sigaction handler {};
    handler.sa_sigaction = explain_fault;
    handler.sa_flags = SA_SIGINFO | SA_ONSTACK;
    sigaction(SIGSEGV, &handler, &earlier_handler);
}

size_t footprint(size_t bytes) {
    return round_up(bytes + 2 * ALIGNMENT, GRANULE);
}

bool may_pin(size_t bytes) {
    static const auto limit = static_cast<size_t>(number_setting("KMOE_EMULATE_PINNED_MIB", "0", 1 << 30)) << 20;
    if (!limit) return true;
    for (const auto &[start, region] : regions()) bytes += region.owner == HOST ? region.bytes : 0;
    return bytes <= limit;
}

} // namespace

const Region *find_region(uintptr_t address) {
    auto after = regions().upper_bound(address);
    if (after == regions().begin()) return nullptr;
    const Region &region = std::prev(after)->second;
    return region.holds(address, 1) ? &region : nullptr;
}

bool in_device_space(uintptr_t address) {
    return space && address - reinterpret_cast<uintptr_t>(space) < SPACE_BYTES;
}

std::string describe_address(uintptr_t address) {
    const Region *region = find_region(address);
    if (region) return region->owner == HOST ? "pinned host memory" : "memory of GPU " + std::to_string(region->owner);
    if (address < GRANULE) return "a null pointer";
    return in_device_space(address) ? "device memory that is freed or out of bounds" : "pageable host memory";
}

void expose_device_memory(bool exposed) {
    if (space && exposed != space_exposed) protect(space, space_used, exposed);
    space_exposed = exposed;
}

} // namespace emulator

using namespace emulator;

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    Call call;
    if (call.refused()) return call.error;
    const Gpu &gpu = machine().gpus[call.device];
    *free_bytes = gpu.total_bytes - gpu.used_bytes;
    *total_bytes = gpu.total_bytes;
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **pointer, size_t bytes) {
    Call call;
    forbid_during_capture(call);
    *pointer = nullptr;
    if (call.refused(cudaErrorMemoryAllocation) || bytes == 0) return call.error;
    Gpu &gpu = machine().gpus[call.device];
    if (bytes > gpu.total_bytes - gpu.used_bytes) return call.end(cudaErrorMemoryAllocation);
    if (!space) reserve_space();
    if (footprint(bytes) > SPACE_BYTES - space_used) fail("cudaMalloc has used up the emulator's addresses");
    char *start = space + space_used;
    space_used += footprint(bytes);
    *pointer = start + ALIGNMENT;
    protect(start, footprint(bytes), true);
    if (!machine().dry) poison(*pointer, bytes);
    protect(start, footprint(bytes), space_exposed);
    add_region(*pointer, bytes, call.device, false);
    gpu.used_bytes += bytes;
    gpu.peak_bytes = std::max(gpu.peak_bytes, gpu.used_bytes);
    return cudaSuccess;
}

cudaError_t cudaFree(void *pointer) {
    Call call;
    forbid_during_capture(call);
    if (pointer) {
        const Region *found = region_starting_at(pointer);
        if (!found || found->owner == HOST) fail("cudaFree of %p, which is no live result of cudaMalloc", pointer);
        Region region = *found;
        drain(call, region.owner);
        regions().erase(region.start);
        machine().gpus[region.owner].used_bytes -= region.bytes;
        madvise(static_cast<char *>(pointer) - ALIGNMENT, footprint(region.bytes), MADV_DONTNEED);
    }
    call.refused();
    return call.error;
}

cudaError_t cudaHostAlloc(void **pointer, size_t bytes, unsigned /*flags*/) {
    Call call;
    forbid_during_capture(call);
    *pointer = nullptr;
    if (call.refused(cudaErrorMemoryAllocation) || bytes == 0) return call.error;
    if (!may_pin(bytes)) return call.end(cudaErrorMemoryAllocation);
    if (machine().dry) { /* it may be more than this machine has */
        void *mapping =
            mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (mapping == MAP_FAILED) return call.end(cudaErrorMemoryAllocation);
        *pointer = mapping;
    } else {
        if (posix_memalign(pointer, ALIGNMENT, bytes)) return call.end(cudaErrorMemoryAllocation);
        poison(*pointer, bytes);
    }
    add_region(*pointer, bytes, HOST, false);
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *pointer) {
    Call call;
    forbid_during_capture(call);
    if (!pointer) return cudaSuccess;
    const Region *region = region_starting_at(pointer);
    if (!region || region->owner != HOST || region->registered)
        fail("cudaFreeHost of %p, which is no live result of cudaHostAlloc", pointer);
    drain(call, EVERY_GPU);
    if (machine().dry)
        munmap(pointer, region->bytes);
    else
        free(pointer);
    regions().erase(uintptr_t{region->start});
    return cudaSuccess;
}

cudaError_t cudaHostRegister(void *pointer, size_t bytes, unsigned /*flags*/) {
    Call call;
    forbid_during_capture(call);
    if (call.refused(cudaErrorMemoryAllocation)) return call.error;
    auto start = reinterpret_cast<uintptr_t>(pointer);
    if (in_device_space(start)) fail("cudaHostRegister of %s", describe_address(start).c_str());
    if (!pointer || bytes == 0) return call.end(cudaErrorInvalidValue);
    auto next = regions().lower_bound(start);
    if (find_region(start) || (next != regions().end() && next->first - start < bytes))
        return call.end(cudaErrorHostMemoryAlreadyRegistered);
    if (!may_pin(bytes)) return call.end(cudaErrorMemoryAllocation);
    add_region(pointer, bytes, HOST, true);
    return cudaSuccess;
}

cudaError_t cudaHostUnregister(void *pointer) {
    Call call;
    forbid_during_capture(call);
    const Region *region = region_starting_at(pointer);
    if (!region || !region->registered) return call.end(cudaErrorHostMemoryNotRegistered);
    drain(call, EVERY_GPU);
    regions().erase(reinterpret_cast<uintptr_t>(pointer));
    return cudaSuccess;
}
