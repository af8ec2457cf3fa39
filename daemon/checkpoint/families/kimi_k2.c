/* Kimi K2: DeepSeek-V3 under a name of its own. Its GGUF files are DeepSeek-V3's. */
#include "daemon/checkpoint/families/family.h"

static const struct setting_default defaults[] = {
    {"q_lora_rank", 1536}, {"norm_topk_prob", 1}, {"rope_interleave", 1}, {NULL, 0}};

static void configure(const struct settings *s, struct blueprint *b) {
    family_deepseek_v3.configure(s, b);
}

const struct family family_kimi_k2 = {
    .model_type = "kimi_k2",
    .architecture = "deepseek2",
    .defaults = defaults,
    .configure = configure,
};
