/* The calls on streams and events. */
#include "tests/emulator/scheduler.h"

using namespace emulator;

/* The scheduler shares a stream, so its work outlives the handle. */
struct CUstream_st {
    std::shared_ptr<Stream> stream;
};

struct CUevent_st {
    int device = 0;
    bool timed = false;
    std::shared_ptr<Marker> marker;   /* of the last record, if any */
    std::shared_ptr<Capture> capture; /* in which that record was made, if any */
    Progress progress;
};

namespace {

std::shared_ptr<Stream> new_stream(int device) {
    auto stream = std::make_shared<Stream>();
    stream->device = device;
    return stream;
}

Stream &uncaptured(const Call &call, cudaStream_t handle) {
    Stream &stream = resolve(call, handle);
    if (stream.capture) fail("%s on a stream during capture", call.name);
    return stream;
}

std::shared_ptr<Marker> uncaptured(const Call &call, cudaEvent_t event) {
    if (event->capture) fail("%s on an event that was recorded during capture", call.name);
    return event->marker;
}

cudaError_t status(Call &call, int device, bool done) {
    cudaError_t fault = machine().gpus[device].fault;
    return call.end(fault ? fault : done ? cudaSuccess : cudaErrorNotReady);
}

} // namespace

Stream &emulator::resolve(const Call &call, cudaStream_t handle) {
    if (handle) return *handle->stream;
    forbid_during_capture(call);
    static auto *const defaults = new std::map<int, std::shared_ptr<Stream>>;
    std::shared_ptr<Stream> &stream = (*defaults)[call.device];
    if (!stream) stream = new_stream(call.device);
    return *stream;
}

void emulator::submit(Stream &stream, Step step) {
    (stream.capture ? capture_step : enqueue)(stream, std::move(step));
}

void emulator::submit_work(Call &call, Stream &stream, Step step) {
    if (!machine().launch_list.empty()) return;
    if (step.kind == Step::KERNEL) scheduler().describe(step);
    if (!stream.capture) scheduler().charge_call(call);
    await_room(call, stream);
    submit(stream, std::move(step));
}

cudaError_t emulator::synchronize(Call &call, Stream &stream) {
    int device = stream.device;
    await_stream(call, stream);
    return status(call, device, true);
}

cudaError_t cudaDeviceSynchronize() {
    Call call;
    forbid_during_capture(call);
    drain(call, call.device);
    call.refused(cudaErrorLaunchFailure);
    return call.error;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
    Call call;
    if (call.refused(cudaErrorMemoryAllocation)) return call.error;
    if (flags != cudaStreamNonBlocking) fail("only streams made with cudaStreamNonBlocking are emulated");
    *stream = new CUstream_st{new_stream(call.device)};
    return cudaSuccess;
}

/* A priority is only a hint. */
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int /*priority*/) {
    return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    if (least) *least = 0;
    if (greatest) *greatest = -5;
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    Call call;
    if (!stream) fail("cudaStreamDestroy of the default stream");
    uncaptured(call, stream);
    delete stream;
    return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    Call call;
    if (call.refused(cudaErrorLaunchFailure)) return call.error;
    const Stream &queue = uncaptured(call, stream);
    if (queue.steps.empty()) host_learns(queue.history);
    return status(call, queue.device, queue.steps.empty());
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    Call call;
    if (call.refused(cudaErrorLaunchFailure)) return call.error;
    return synchronize(call, uncaptured(call, stream));
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
    Call call;
    if (call.refused() || !event->marker) return call.error;
    Stream &queue = resolve(call, stream);
    if (event->capture)
        capture_follow(queue, event->capture, event->progress);
    else if (queue.capture)
        fail("cudaStreamWaitEvent during capture, on an event that was recorded outside it");
    submit(queue, {Step::WAIT, event->marker});
    return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t *event) {
    return cudaEventCreateWithFlags(event, cudaEventDefault);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    Call call;
    if (call.refused(cudaErrorMemoryAllocation)) return call.error;
    *event = new CUevent_st;
    (*event)->device = call.device;
    (*event)->timed = !(flags & cudaEventDisableTiming);
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    Call call;
    delete event;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    Call call;
    if (call.refused()) return call.error;
    Stream &queue = resolve(call, stream);
    if (event->device != queue.device)
        fail("cudaEventRecord of an event of GPU %d on a stream of GPU %d", event->device, queue.device);
    event->marker = std::make_shared<Marker>();
    event->capture = queue.capture;
    event->progress = queue.progress;
    submit(queue, {Step::RECORD, event->marker});
    return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    Call call;
    if (call.refused(cudaErrorLaunchFailure)) return call.error;
    if (std::shared_ptr<Marker> marker = uncaptured(call, event)) await(call, *marker);
    return status(call, event->device, true);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    Call call;
    if (call.refused(cudaErrorLaunchFailure)) return call.error;
    std::shared_ptr<Marker> marker = uncaptured(call, event);
    if (marker && marker->reached) host_learns(marker->history);
    return status(call, event->device, !marker || marker->reached);
}

int emulator_drops_wait(const char *file, int line) {
    Call call;
    std::string site = std::string(file) + ":" + std::to_string(line);
    machine().wait_sites.insert(site);
    return ("," + machine().dropped_waits + ",").find("," + site + ",") != std::string::npos;
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    Call call;
    if (call.refused()) return call.error;
    std::shared_ptr<Marker> first = uncaptured(call, start), last = uncaptured(call, end);
    if (!first || !last || !start->timed || !end->timed || start->device != end->device)
        fail("cudaEventElapsedTime needs two recorded events of one GPU, made without cudaEventDisableTiming");
    if (!first->reached || !last->reached) return cudaErrorNotReady;
    *milliseconds = static_cast<float>(1e3 * (last->seconds - first->seconds));
    return cudaSuccess;
}
