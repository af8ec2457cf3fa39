/* Stream capture and graphs. A graph keeps the steps of each captured stream, and replays each on a stream of its own.
 */
#include "tests/emulator/scheduler.h"

#include <set>
#include <thread>

using namespace emulator;

/* The first branch is the stream on which capture began. Each of the others starts with a wait. */
struct CUgraph_st {
    struct Branch {
        int device;
        std::vector<Step> steps;
    };
    std::vector<Branch> branches;
};

struct CUgraphExec_st {
    CUgraph_st graph;
    std::shared_ptr<Marker> last_end; /* launches of one graph never overlap */
};

struct emulator::Capture {
    cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
    std::thread::id thread = std::this_thread::get_id();
    std::vector<Stream *> streams; /* by branch; empty once the capture has ended */
    CUgraph_st graph;
};

namespace {

std::set<const Capture *> &open_captures() {
    static auto *const open = new std::set<const Capture *>;
    return *open;
}

void add_branch(const std::shared_ptr<Capture> &capture, Stream &stream) {
    stream.capture = capture;
    stream.branch = capture->streams.size();
    capture->streams.push_back(&stream);
    capture->graph.branches.push_back({stream.device, {}});
}

} // namespace

void emulator::capture_step(Stream &stream, Step step) {
    if (step.kind == Step::KERNEL || step.kind == Step::TRANSFER) stream.progress[stream.branch]++;
    stream.capture->graph.branches[stream.branch].steps.push_back(std::move(step));
}

void emulator::capture_follow(Stream &stream, const std::shared_ptr<Capture> &capture, const Progress &point) {
    if (capture->streams.empty()) fail("cudaStreamWaitEvent on an event that was recorded in a capture that has ended");
    if (!stream.capture) add_branch(capture, stream);
    if (stream.capture != capture) fail("cudaStreamWaitEvent during capture, on an event of another capture");
    for (auto [branch, count] : point) stream.progress[branch] = std::max(stream.progress[branch], count);
}

void emulator::forbid_during_capture(const Call &call) {
    for (const Capture *capture : open_captures())
        if (capture->mode == cudaStreamCaptureModeGlobal || capture->thread == std::this_thread::get_id())
            fail("%s during capture", call.name);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
    Call call;
    if (call.refused()) return call.error;
    if (!stream) fail("cudaStreamBeginCapture on the default stream");
    Stream &origin = resolve(call, stream);
    if (origin.capture) fail("cudaStreamBeginCapture on a stream during capture");
    add_branch(std::make_shared<Capture>(), origin);
    origin.capture->mode = mode;
    open_captures().insert(origin.capture.get());
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    Call call;
    Stream &origin = resolve(call, stream);
    std::shared_ptr<Capture> capture = origin.capture;
    if (!capture || origin.branch != 0 || capture->thread != std::this_thread::get_id())
        fail("cudaStreamEndCapture on a stream on which this thread began no capture");
    Progress joined = origin.progress;
    for (Stream *member : capture->streams) {
        if (joined[member->branch] != member->progress[member->branch])
            fail("cudaStreamEndCapture with work on another stream that was not joined");
        member->capture = nullptr;
        member->progress.clear();
    }
    capture->streams.clear();
    open_captures().erase(capture.get());
    *graph = call.refused() ? nullptr : new CUgraph_st(std::move(capture->graph));
    return call.error;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long /*flags*/) {
    Call call;
    if (call.refused(cudaErrorMemoryAllocation)) return call.error;
    *executable = new CUgraphExec_st{*graph, nullptr};
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
    Call call;
    if (call.refused(cudaErrorLaunchFailure)) return call.error;
    Stream &origin = resolve(call, stream);
    const auto &branches = executable->graph.branches;
    if (origin.capture) fail("cudaGraphLaunch on a stream during capture");
    if (origin.device != branches[0].device)
        fail("cudaGraphLaunch of a graph of GPU %d on a stream of GPU %d", branches[0].device, origin.device);
    machine().gpus[origin.device].graph_launches++;
    scheduler().charge_call(call);
    if (executable->last_end) enqueue(origin, {Step::WAIT, executable->last_end});
    std::map<const Marker *, std::shared_ptr<Marker>> markers; /* this launch's, by the captured ones */
    for (const auto &branch : branches) {
        auto queue = &branch == branches.data() ? origin.shared_from_this() : std::make_shared<Stream>();
        queue->device = branch.device;
        for (Step step : branch.steps) {
            if (step.marker)
                step.marker = markers.try_emplace(step.marker.get(), std::make_shared<Marker>()).first->second;
            step.in_graph = true;
            if (branches.size() == 1) await_room(call, *queue); /* a join could wait for a branch to come */
            enqueue(*queue, std::move(step));
        }
    }
    executable->last_end = std::make_shared<Marker>();
    enqueue(origin, {Step::RECORD, executable->last_end});
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    Call call;
    delete graph;
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
    Call call;
    delete executable;
    return cudaSuccess;
}
