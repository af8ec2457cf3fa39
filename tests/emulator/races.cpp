/* The happens-before check; see races.h. */
#include "tests/emulator/races.h"

#include "tests/emulator/memory.h"
#include "tests/emulator/stream.h"

#include <array>
#include <unordered_map>

namespace emulator {
namespace {

constexpr size_t WORD = 4, PAGE_WORDS = 1024;

/* One step, or one stretch of a kernel that sleeps. Its number is its index in `accessors`, and 0 is none. */
struct Accessor {
    uint32_t stream;
    int device;
    const char *name;
};

/* The last write, and the last reads since then by two streams. */
struct Word {
    uint32_t writer, readers[2];
};

using ShadowPage = std::array<Word, PAGE_WORDS>;

struct Races {
    std::vector<Accessor> accessors{1};
    std::map<int, History> ended; /* by GPU */
    std::shared_ptr<const History> host = std::make_shared<History>();
    uint32_t streams = 0;

    /* Only the running step uses the rest. */
    Stream *stream = nullptr;
    bool fenced = false;
    std::unordered_map<uintptr_t, ShadowPage> shadow;
    uintptr_t last_page = 0;
    ShadowPage *last_shadow = nullptr;
};

Races &races() {
    static auto *const state = new Races;
    return *state;
}

void merge(History &into, const History &from) {
    for (auto [stream, access] : from) into[stream] = std::max(into[stream], access);
}

Word &shadow_of(Races &r, uintptr_t word) {
    if (!r.last_shadow || word / PAGE_WORDS != r.last_page) {
        r.last_page = word / PAGE_WORDS;
        r.last_shadow = &r.shadow[r.last_page];
    }
    return (*r.last_shadow)[word % PAGE_WORDS];
}

void expect_ordered(Races &r, uint32_t earlier, const char *did, bool writes, uintptr_t address) {
    const Accessor &first = r.accessors[earlier], &second = r.accessors.back();
    if (!earlier || first.stream == second.stream) return;
    auto known = r.stream->history.find(first.stream);
    if (known != r.stream->history.end() && known->second >= earlier) return;
    fail("race: %s on GPU %d %s %s at %#zx, which %s on GPU %d %s on another stream, and no wait orders the two",
         second.name, second.device, writes ? "writes" : "reads",
         in_device_space(address) ? "device memory" : "host memory", address, first.name, first.device, did);
}

} // namespace

std::shared_ptr<const History> host_history() {
    return machine().checks_races ? races().host : nullptr;
}

void host_learns(const History &history) {
    if (!machine().checks_races) return;
    auto merged = std::make_shared<History>(*races().host);
    merge(*merged, history);
    races().host = merged;
}

void host_learns_all(int device) {
    for (const auto &[gpu, history] : races().ended)
        if (device == EVERY_GPU || device == gpu) host_learns(history);
}

void begin_accesses(Stream &stream, const Step &step) {
    if (!machine().checks_races) return;
    Races &r = races();
    merge(stream.history, *step.follows);
    if (step.kind == Step::WAIT) merge(stream.history, step.marker->history);
    if (step.marker) return;
    if (!stream.number) stream.number = ++r.streams;
    stream.history[stream.number] = r.ended[stream.device][stream.number] = r.accessors.size();
    r.accessors.push_back({stream.number, stream.device, step.launch ? step.launch->kernel->name.c_str() : "a copy"});
    r.stream = &stream;
    r.fenced = false;
}

void note_system_fence() {
    if (!machine().checks_races) return;
    std::lock_guard lock(machine().mutex);
    merge(races().stream->history, *races().host);
    races().fenced = true;
}

void note_access(uintptr_t address, size_t bytes, bool writes) {
    Races &r = races();
    auto own = static_cast<uint32_t>(r.accessors.size() - 1);
    bool raises_flag = writes && r.fenced && !in_device_space(address);
    if (raises_flag) {
        std::lock_guard lock(machine().mutex);
        host_learns(r.stream->history);
    }
    for (uintptr_t at = address / WORD; at * WORD < address + bytes; at++) {
        Word &word = shadow_of(r, at);
        if (raises_flag) {
            word = {};
            continue;
        }
        expect_ordered(r, word.writer, "wrote", writes, at * WORD);
        if (writes) {
            for (uint32_t reader : word.readers) expect_ordered(r, reader, "read", true, at * WORD);
            word = {own, {}};
        } else {
            if (r.accessors[word.readers[0]].stream != r.stream->number) word.readers[1] = word.readers[0];
            word.readers[0] = own;
        }
    }
}

} // namespace emulator
