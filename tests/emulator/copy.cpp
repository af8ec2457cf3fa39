/* Copies and fills, with the synchronisation that CUDA documents for each kind and no more. */
#include "tests/emulator/memory.h"
#include "tests/emulator/sparse.h"
#include "tests/emulator/stream.h"

using namespace emulator;

namespace {

constexpr size_t ASYNCHRONOUS_PAGEABLE_BYTES = size_t{64} << 10;
constexpr size_t LARGEST_DRY_FILL = size_t{1} << 20;

enum Side { PAGEABLE, PINNED, DEVICE };

size_t extent(size_t pitch, size_t width, size_t height) {
    return pitch * (height - 1) + width;
}

/* Which side a range is on. It must lie in one allocation, and on `device` if it is on a GPU. */
Side locate(const char *call, const char *role, const void *pointer, size_t bytes, int device) {
    auto address = reinterpret_cast<uintptr_t>(pointer);
    const Region *region = find_region(address);
    if (region ? region->owner != HOST && region->owner != device : !pointer || in_device_space(address))
        fail("%s on GPU %d: the %s is %s", call, device, role, describe_address(address).c_str());
    if (!region) return PAGEABLE;
    if (!region->holds(address, bytes))
        fail("%s: the %s of %zu bytes runs past the end of its allocation, in %s", call, role, bytes,
             describe_address(address).c_str());
    return region->owner == HOST ? PINNED : DEVICE;
}

void expect_side(const char *call, const char *role, const void *pointer, Side side, bool on_device) {
    if ((side == DEVICE) != on_device)
        fail("%s: the %s should be on the %s, and is %s", call, role, on_device ? "device" : "host",
             describe_address(reinterpret_cast<uintptr_t>(pointer)).c_str());
}

struct PitchedCopy {
    void *to;
    size_t to_pitch;
    const void *from;
    size_t from_pitch;
    size_t width;
    size_t height;

    void run() const {
        if (machine().dry) return sparse_copy(to, to_pitch, from, from_pitch, width, height);
        for (size_t row = 0; row < height; row++)
            memcpy(static_cast<char *>(to) + row * to_pitch, static_cast<const char *>(from) + row * from_pitch, width);
    }

    void note_accesses(Side target, Side source) const {
        for (size_t row = 0; machine().checks_races && row < height; row++) {
            if (source != PAGEABLE) note_access(reinterpret_cast<uintptr_t>(from) + row * from_pitch, width, false);
            if (target != PAGEABLE) note_access(reinterpret_cast<uintptr_t>(to) + row * to_pitch, width, true);
        }
    }

    Demand work(Side target, Side source) const {
        auto bytes = static_cast<double>(width * height);
        Demand work;
        work.vram_bytes = bytes * ((target == DEVICE) + (source == DEVICE));
        work.to_gpu_bytes = source == DEVICE ? 0 : bytes;
        work.to_host_bytes = target == DEVICE ? 0 : bytes;
        work.pageable = target == PAGEABLE || source == PAGEABLE;
        work.source = source != DEVICE && (height == 1 || from_pitch == width) ? from : nullptr;
        return work;
    }

    Side target(const char *call, int device) const {
        return locate(call, "destination", to, extent(to_pitch, width, height), device);
    }

    Side source(const char *call, int device) const {
        return locate(call, "source", from, extent(from_pitch, width, height), device);
    }
};

cudaError_t submit_copy(Call &call, PitchedCopy copy, cudaMemcpyKind kind, cudaStream_t handle, bool blocking) {
    if (call.refused() || copy.width == 0 || copy.height == 0) return call.error;
    Stream &stream = resolve(call, handle);
    int device = stream.device;
    const char *name = call.name;
    if (copy.width > copy.to_pitch || copy.width > copy.from_pitch) fail("%s: a row is wider than its pitch", name);
    Side target = copy.target(name, device), source = copy.source(name, device);
    if (kind != cudaMemcpyDefault) {
        expect_side(name, "destination", copy.to, target,
                    kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice);
        expect_side(name, "source", copy.from, source,
                    kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice);
    }
    if (stream.capture && (target == PAGEABLE || source == PAGEABLE))
        fail("%s with pageable host memory during capture", name);

    /* A pageable source is staged before the call returns, and reaches the GPU later: even with cudaMemcpy. The
     * driver's buffer is small, so a large copy waits for the stream, and by the clock for itself too. */
    Demand work = copy.work(target, source);
    bool large = copy.width * copy.height > ASYNCHRONOUS_PAGEABLE_BYTES;
    std::shared_ptr<std::vector<char>> staged;
    if (source == PAGEABLE && target == DEVICE && !(large && machine().clocked)) {
        if (blocking || large) synchronize(call, stream);
        staged = std::make_shared<std::vector<char>>(copy.width * copy.height);
        PitchedCopy{staged->data(), copy.width, copy.from, copy.from_pitch, copy.width, copy.height}.run();
        copy.from = staged->data();
        copy.from_pitch = copy.width;
    }
    submit_work(call, stream, Step::transfer(work, [name, device, copy, target, source, staged] {
                    if (copy.target(name, device) != target || copy.source(name, device) != source)
                        fail("%s runs after its pinned memory was released", name);
                    copy.note_accesses(target, source);
                    copy.run();
                    Gpu &gpu = machine().gpus[device];
                    if (target == DEVICE && source != DEVICE) gpu.host_to_device_bytes += copy.width * copy.height;
                    if (target != DEVICE && source == DEVICE) gpu.device_to_host_bytes += copy.width * copy.height;
                }));
    bool left_to_gpu = staged || (target == DEVICE && source == DEVICE);
    if (left_to_gpu || (!blocking && target != PAGEABLE && source != PAGEABLE)) return cudaSuccess;
    return synchronize(call, stream);
}

cudaError_t submit_fill(Call &call, void *to, int value, size_t bytes, cudaStream_t handle) {
    if (call.refused() || bytes == 0) return call.error;
    Stream &stream = resolve(call, handle);
    auto check = [name = call.name, device = stream.device, to, bytes] {
        expect_side(name, "destination", to, locate(name, "destination", to, bytes, device), true);
    };
    check();
    submit_work(call, stream, Step::transfer({static_cast<double>(bytes)}, [=] {
                    check();
                    if (machine().checks_races) note_access(reinterpret_cast<uintptr_t>(to), bytes, true);
                    if (machine().dry && value == 0) return sparse_clear(to, bytes);
                    if (machine().dry && bytes > LARGEST_DRY_FILL) return;
                    memset(to, value, bytes);
                }));
    return cudaSuccess;
}

} // namespace

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, cudaMemcpyKind kind) {
    Call call;
    forbid_during_capture(call);
    return submit_copy(call, {to, bytes, from, bytes, bytes, 1}, kind, nullptr, true);
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
    Call call;
    return submit_copy(call, {to, bytes, from, bytes, bytes, 1}, kind, stream, false);
}

cudaError_t cudaMemcpy2DAsync(void *to, size_t to_pitch, const void *from, size_t from_pitch, size_t width,
                              size_t height, cudaMemcpyKind kind, cudaStream_t stream) {
    Call call;
    return submit_copy(call, {to, to_pitch, from, from_pitch, width, height}, kind, stream, false);
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t stream) {
    Call call;
    return submit_fill(call, to, value, bytes, stream);
}
