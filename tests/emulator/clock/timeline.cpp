/* Turns work into time. Activities that want more of a bandwidth than there is all slow down by the same factor. */
#include "tests/emulator/clock/timeline.h"

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstring>

namespace emulator {
namespace {

constexpr struct clock_host HOSTS[] = {{"desktop", 65e9, 4e12, 65e9}, {"server", 600e9, 20e12, 600e9}};
constexpr double X16_BYTES = 25e9, X4_BYTES = 6e9, VRAM_BYTES = 900e9;
constexpr double ATTENTION_OPERATIONS = 135e12, GEMM_OPERATIONS = 170e12;
constexpr double GRAPH_NODE_SECONDS = 1e-6; /* a graph is one launch, and its kernels follow each other closely */
constexpr double PAGEABLE_PASSES = 3;       /* the driver reads and writes RAM before the link reads it */
constexpr double INSTANT = 1e-12;

/* The bandwidths that are shared, and the engines, are numbered alike. */
constexpr int RAM = 0;
enum GpuPart { KERNELS = 1, TO_GPU, TO_HOST };

int part_of(int device, GpuPart part) {
    return TO_HOST * device + part;
}

} // namespace

Timeline::Timeline() {
    std::string name = setting("KMOE_EMULATE_HOST", "desktop");
    for (const struct clock_host &known : HOSTS)
        if (name == known.name) host = known;
    if (!host.name) fail("KMOE_EMULATE_HOST holds \"%s\"; give desktop or server", name.c_str());
    host.cpu_bytes *= number_setting("KMOE_EMULATE_CPU_SHARE", "1", 1);
    if (host.cpu_bytes == 0) fail("KMOE_EMULATE_CPU_SHARE holds 0; give a share of RAM's bandwidth, up to 1");
    for (size_t gpu = 0; gpu < machine().gpus.size(); gpu++) {
        double lanes = number_setting("KMOE_EMULATE_LANES", "16", 16, gpu);
        if (lanes != 16 && lanes != 4) fail("KMOE_EMULATE_LANES holds %g; give 16 or 4", lanes);
        link_bytes.push_back(lanes == 16 ? X16_BYTES : X4_BYTES);
    }
    cpu_lag = number_setting("KMOE_EMULATE_CPU_LAG", "0", 1);
    download_lag = number_setting("KMOE_EMULATE_DOWNLOAD_LAG", "0", 1);
    kernel_lag = number_setting("KMOE_EMULATE_KERNEL_LAG", "0", 1);
    copy_lag = number_setting("KMOE_EMULATE_COPY_LAG", "0", 1);
    std::string path = setting("KMOE_EMULATE_TRACE", "");
    if (path.empty()) return;
    trace = fopen(path.c_str(), "w");
    if (!trace) fail("cannot write %s, which KMOE_EMULATE_TRACE names: %s", path.c_str(), strerror(errno));
    fputs("[\n", trace);
}

/* In Chrome's trace event format, which lets the list stay open. Each GPU is a process, with a thread for each part. */
void Timeline::trace_activity(const Activity &activity) const {
    int gpu = (activity.lane + TO_HOST - 1) / TO_HOST;
    fprintf(trace, "{\"name\": \"%s\", \"ph\": \"X\", \"pid\": %d, \"tid\": %d, \"ts\": %.3f, \"dur\": %.3f},\n",
            activity.name, gpu, activity.lane, activity.began * 1e6, (now - activity.began) * 1e6);
}

Activity Timeline::for_host(int engine, double seconds, double ram_bytes) {
    Activity activity;
    activity.engine = engine;
    activity.latency = engine == CPU_WORKERS ? cpu_lag : 0;
    activity.left = std::max({seconds, ram_bytes / host.ram_bytes, INSTANT});
    activity.loads[RAM] = ram_bytes / host.ram_bytes / activity.left;
    activity.busy = engine == CPU_WORKERS ? &span.cpu : nullptr;
    return activity;
}

/* A kernel that moves data over the link takes few multiprocessors, so it counts as the link's work and holds up only
 * its own stream. */
Activity Timeline::for_step(const Step &step, int device) {
    Demand work = step.work ? step.work() : Demand{};
    double to_gpu = work.to_gpu_bytes / link_bytes[device], to_host = work.to_host_bytes / link_bytes[device];
    double arithmetic = work.gemm_operations / GEMM_OPERATIONS + work.attention_operations / ATTENTION_OPERATIONS;
    Activity activity = for_host(NO_ENGINE, std::max({to_gpu, to_host, arithmetic, work.vram_bytes / VRAM_BYTES}),
                                 (work.to_gpu_bytes + work.to_host_bytes) * (work.pageable ? PAGEABLE_PASSES : 1));
    GpuPart part = to_gpu > 0 ? TO_GPU : to_host > 0 ? TO_HOST : KERNELS;
    bool kernel = step.kind == Step::KERNEL;
    activity.lane = part_of(device, part);
    activity.name = kernel ? step.launch->kernel->name.c_str() : "copy";
    if (part == KERNELS || !kernel) activity.engine = part_of(device, part);
    activity.latency = (step.in_graph ? GRAPH_NODE_SECONDS : LAUNCH_SECONDS) + (kernel ? kernel_lag : copy_lag);
    if (!kernel && part == TO_HOST) activity.latency += download_lag;
    activity.loads[part_of(device, TO_GPU)] = to_gpu / activity.left;
    activity.loads[part_of(device, TO_HOST)] = to_host / activity.left;

    auto &gpu = span.gpu[device];
    activity.busy = part == TO_GPU ? &gpu.to_gpu : part == TO_HOST ? &gpu.to_host : &gpu.kernels;
    gpu.to_gpu_bytes += work.to_gpu_bytes;
    gpu.to_host_bytes += work.to_host_bytes;
    if (work.source) count_copy(reinterpret_cast<uintptr_t>(work.source), static_cast<size_t>(work.to_gpu_bytes));
    return activity;
}

void Timeline::add(Activity activity) {
    activities.push_back(std::move(activity));
}

std::vector<Activity *> Timeline::under_way() {
    std::vector<Activity *> found;
    uint64_t taken = 0;
    for (Activity &activity : activities) {
        uint64_t engine = activity.engine == NO_ENGINE ? 0 : uint64_t{1} << activity.engine;
        if (!(taken & engine)) found.push_back(&activity);
        taken |= engine;
    }
    return found;
}

/* All speeds rise together. Where a bandwidth runs out, those that draw on it stop, and the others go on rising. */
void Timeline::share_bandwidth(std::vector<Activity *> rising) {
    std::map<int, double> used;
    while (!rising.empty()) {
        std::map<int, double> wanted;
        for (const Activity *activity : rising)
            for (auto [bandwidth, load] : activity->loads) wanted[bandwidth] += load;
        double speed = 1;
        int scarce = -1;
        for (auto [bandwidth, load] : wanted) {
            if (load == 0 || 1 - used[bandwidth] >= speed * load) continue;
            speed = (1 - used[bandwidth]) / load;
            scarce = bandwidth;
        }
        auto stopped = std::stable_partition(rising.begin(), rising.end(), [&](Activity *activity) {
            return scarce >= 0 && !(activity->loads.count(scarce) && activity->loads[scarce] > 0);
        });
        std::for_each(stopped, rising.end(), [&](Activity *activity) {
            activity->speed = speed;
            for (auto [bandwidth, load] : activity->loads) used[bandwidth] += speed * load;
        });
        rising.erase(stopped, rising.end());
    }
}

double Timeline::next_change() {
    std::vector<Activity *> drawing;
    double soonest = INFINITY;
    for (Activity *activity : under_way()) {
        if (activity->latency > 0)
            soonest = std::min(soonest, activity->latency);
        else
            drawing.push_back(activity);
    }
    share_bandwidth(drawing);
    for (const Activity *activity : drawing) soonest = std::min(soonest, activity->left / activity->speed);
    return now + soonest;
}

void Timeline::run_until(double time) {
    double passed = time - now;
    std::set<double *> meters;
    std::vector<std::function<void()>> endings;
    now = time;
    span.seconds += passed;
    for (Activity *activity : under_way()) {
        if (activity->latency > 0) {
            activity->latency = activity->latency - passed > INSTANT ? activity->latency - passed : 0;
            continue;
        }
        if (activity->busy && meters.insert(activity->busy).second) *activity->busy += passed;
        if (activity->began < 0) activity->began = now - passed;
        activity->left -= passed * activity->speed;
        if (activity->left > INSTANT) continue;
        if (trace) trace_activity(*activity);
        endings.push_back(std::move(activity->finish));
        activities.remove_if([=](const Activity &other) { return &other == activity; });
    }
    for (const auto &finish : endings) finish();
}

void Timeline::count_copy(uintptr_t start, size_t bytes) {
    auto split = [&](uintptr_t at) { return copies.emplace(at, std::prev(copies.upper_bound(at))->second).first; };
    for (auto end = split(start + bytes), range = split(start); range != end; ++range) range->second++;
}

int Timeline::times_copied(uintptr_t start, size_t bytes) const {
    int max = 0;
    for (auto range = std::prev(copies.upper_bound(start)); range != copies.end() && range->first < start + bytes;
         ++range)
        max = std::max(max, range->second);
    return max;
}

void Timeline::begin_span() {
    span = {};
    copies = {{0, 0}};
}

} // namespace emulator
