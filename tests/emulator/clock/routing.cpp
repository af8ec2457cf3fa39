/* An expert's popularity is the exponential of a normal variable that drifts, forgetting its past in about a thousand
 * tokens. So some experts are hot for a while, and in the long run none is. The variable's spread sets the locality. */
#include "tests/emulator/clock/routing.h"

#include "tests/emulator/machine.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace {

constexpr int DRIFT_TOKENS = 16; /* between two steps of the drift */
constexpr double MEMORY_TOKENS = 1024;
constexpr int LRU_SHARE = 8, TRIAL_LAYERS = 4, TRIAL_TOKENS = 512, BISECTIONS = 8;
constexpr double MAX_SPREAD = 4;

class LayerRouting {
  public:
    LayerRouting(const routing &of, double of_popularity, uint64_t seed)
        : top_k(of.top_k), spread(of_popularity), random{seed * 0x9E3779B97F4A7C15}, levels(of.experts),
          sums(of.experts), room(std::max(of.experts / LRU_SHARE, 1)), links(of.experts + 1) {
        links.back() = {of.experts, of.experts, false};
        for (double &level : levels) level = normal();
    }

    void choose(int32_t *choices) {
        if (tokens++ % DRIFT_TOKENS == 0) drift();
        for (int i = 0; i < top_k;) {
            choices[i] = expert_at(uniform());
            i += std::find(choices, choices + i, choices[i]) == choices + i;
        }
        for (int i = 0; i < top_k; i++) use(choices[i]);
    }

    const int top_k;
    double hits = 0, uses = 0;

  private:
    /* As std::lower_bound, without its unpredictable branches. Even routing needs no search. */
    int expert_at(double fraction) const {
        double wanted = fraction * sums.back();
        if (spread == 0) return static_cast<int>(wanted) - (static_cast<int>(wanted) == wanted);
        size_t first = 0;
        for (size_t count = sums.size(); count > 1; count -= count / 2)
            first += (sums[first + count / 2 - 1] < wanted) * (count / 2);
        return first;
    }

    void evict(int expert) {
        Link &link = links[expert];
        links[link.newer].older = link.older;
        links[link.older].newer = link.newer;
        link.cached = false;
        room++;
    }

    void use(int expert) {
        const int end = links.size() - 1;
        const bool cached = links[expert].cached;
        uses++;
        hits += cached;
        if (cached || !room) evict(cached ? expert : links[end].newer);
        links[expert] = {end, links[end].older, true};
        links[links[end].older].newer = expert;
        links[end].older = expert;
        room--;
    }

    double uniform() {
        return (random.below(UINT32_MAX) + 0.5) / UINT32_MAX;
    }

    double normal() {
        double radius = sqrt(-2 * log(uniform()));
        return radius * cos(2 * M_PI * uniform());
    }

    void drift() {
        double kept = exp(-DRIFT_TOKENS / MEMORY_TOKENS), fresh = sqrt(1 - kept * kept), sum = 0;
        for (size_t e = 0; e < levels.size(); e++) {
            if (spread > 0) levels[e] = kept * levels[e] + fresh * normal();
            sums[e] = sum += exp(spread * levels[e]);
        }
    }

    double spread;
    emulator::Random random;
    int64_t tokens = 0;
    std::vector<double> levels, sums;

    /* The LRU cache is a ring through its experts. The last link is no expert's, and joins the oldest to the newest. */
    struct Link {
        int newer, older;
        bool cached;
    };
    int room;
    std::vector<Link> links;
};

std::vector<LayerRouting> routings;

void start_layers(const routing &routing, int layers, double spread, uint64_t seed) {
    routings.clear();
    for (int layer = 0; layer < layers; layer++) routings.emplace_back(routing, spread, (seed << 16) + layer + 1);
}

double spread_for(const routing &routing, double lru_hits) {
    double low = 0, high = MAX_SPREAD;
    std::vector<int32_t> choices(routing.top_k);
    for (int i = 0; i < BISECTIONS; i++) {
        start_layers(routing, TRIAL_LAYERS, (low + high) / 2, 0);
        for (LayerRouting &layer : routings)
            for (int token = 0; token < TRIAL_TOKENS; token++) layer.choose(choices.data());
        (made_up_routing_lru_hits() < lru_hits ? low : high) = (low + high) / 2;
    }
    return (low + high) / 2;
}

} // namespace

void made_up_routing_start(const routing *routing, int layers) {
    double lru_hits = emulator::number_setting("KMOE_EMULATE_LOCALITY", "0", 1);
    start_layers(*routing, layers, lru_hits > 0 ? spread_for(*routing, lru_hits) : 0, emulator::machine().seed);
}

void made_up_routing_choose(int layer, int tokens, int32_t *choices, int64_t stride, uint64_t *counts) {
    for (int32_t *row = choices; row < choices + tokens * stride; row += stride) {
        routings.at(layer).choose(row);
        for (int i = 0; i < routings[layer].top_k; i++) counts[row[i]]++;
    }
}

double made_up_routing_lru_hits() {
    double hits = 0, uses = 0;
    for (const LayerRouting &layer : routings) hits += layer.hits, uses += layer.uses;
    return uses > 0 ? hits / uses : 0;
}
