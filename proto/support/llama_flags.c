/* llama.cpp's flags, and what takes the place of each. */
#include "proto/support/llama_flags.h"

#include <string.h>

#define SAME(spellings, program, option)                                                                               \
    { spellings, option, "here that is \"" program " --" option "\"" }

static const struct llama_flag flags[] = {
    {"-m --model", NULL, "here the daemon holds the model: \"kmoed --model PATH\", or \"kmoe run PATH\""},
    SAME("-c --ctx-size", "kmoed", "ctx"),
    SAME("-t --threads", "kmoed", "threads"),
    SAME("-np --parallel", "kmoed", "sequences"),
    SAME("-ub --ubatch-size", "kmoed", "chunk"),
    SAME("--rope-scaling", "kmoed", "rope-scaling"),
    SAME("--rope-scale", "kmoed", "rope-scale"),
    SAME("--yarn-orig-ctx", "kmoed", "yarn-orig-ctx"),
    SAME("--host", "kmoe serve", "host"),
    SAME("--port", "kmoe serve", "port"),
    SAME("--api-key-file", "kmoe serve", "api-key-file"),
    SAME("--chat-template-file", "kmoe serve", "chat-template"),
    SAME("--chat-template-kwargs", "kmoe serve", "chat-template-kwargs"),
    SAME("--temp --temperature", "kmoe serve", "temperature"),
    SAME("--top-k", "kmoe serve", "top-k"),
    SAME("--top-p", "kmoe serve", "top-p"),
    SAME("--min-p", "kmoe serve", "min-p"),
    SAME("--repeat-penalty", "kmoe serve", "repetition-penalty"),
    SAME("--presence-penalty", "kmoe serve", "presence-penalty"),
    SAME("--frequency-penalty", "kmoe serve", "frequency-penalty"),
    SAME("-n --predict --n-predict", "kmoe serve", "max-tokens"),
    SAME("--reasoning-budget", "kmoe serve", "thinking-budget"),
    SAME("-s --seed", "kmoe chat", "seed"),
    SAME("-sys --system-prompt", "kmoe chat", "system"),
    {"-hf -hfr --hf-repo -hff --hf-file -mu --model-url", NULL,
     "here \"kmoe run ORG/NAME:QUANT\" downloads a model and runs it, and \"kmoe pull\" only downloads it"},
    {"-lzm --lazy-mode", NULL,
     "leave it out: an n-gram table stays on disk unless RAM is to spare. --ngram-table chooses"},
    {"-hft --hf-token", NULL, "set $HF_TOKEN"},
    {"-ngl --gpu-layers --n-gpu-layers -ot --override-tensor -cmoe --cpu-moe -ncmoe --n-cpu-moe -ncffn --n-cpu-ffn "
     "--moe-cache-mib --moe-cache-cpu-share -nkvo --no-kv-offload -fit --fit -fitt --fit-target",
     NULL,
     "leave it out: kmoed places the layers and experts itself, as \"kmoed --plan\" shows. --vram limits each GPU, and "
     "--gpus 0 uses none"},
    {"-ts --tensor-split -sm --split-mode -mg --main-gpu -dev --device", NULL,
     "kmoed shares the model among all GPUs. \"kmoed --vram 22G,10G\" limits each, and $CUDA_VISIBLE_DEVICES chooses "
     "them"},
    {"-b --batch-size", NULL, "\"kmoed --chunk\" is the batch size, in tokens"},
    {"-tb --threads-batch", NULL, "\"kmoed --threads\" serves both prefill and decode"},
    {"-ctk --cache-type-k -ctv --cache-type-v", NULL, "\"kmoed --cache-type\" sets both, to f16 or q8_0"},
    {"--numa", NULL, "leave it out: kmoed uses every NUMA node, and --shards sets how many"},
    {"--rpc", NULL, "several hosts run under \"mpirun kmoed\""},
    SAME("-md --model-draft --spec-draft-model", "kmoed", "draft-model"),
    {"--spec-type --mtp", NULL,
     "\"kmoed --speculation\" chooses how to draft, and \"kmoed --draft-model\" names a drafter"},
    {"--draft --draft-n --draft-max --spec-draft-n-max", NULL,
     "\"kmoed --draft-tokens\" fixes the number of draft tokens"},
    {"--no-cache-prompt", NULL, "here that is \"kmoed --no-prefix-cache\""},
    {"--api-key", NULL, "set $KMOE_API_KEY, or use \"kmoe serve --api-key-file\": others can read a command line"},
    {"-rea --reasoning --reasoning-effort", NULL, "here that is \"kmoe serve --think\""},
    {"-p --prompt", NULL, "give the text itself, as in \"kmoe generate TEXT\" or \"kmoe run MODEL TEXT\""},
    {"-a --alias", NULL, "leave it out: \"kmoe serve\" answers to any name of a model"},
    {"-to --timeout", NULL, "see \"kmoe serve --idle-timeout\" and --deadline"},
    {"-j --json-schema -jf --json-schema-file", NULL,
     "use \"kmoe chat --json-schema\", or response_format in a request"},
    {"-fa --flash-attn --jinja --mlock --no-mmap -lm --load-mode -cb --cont-batching -kvu --kv-unified --cache-prompt "
     "--cache-reuse --no-context-shift --reasoning-format --metrics --props --no-warmup -cnv --conversation -rtr -thp "
     "-mla -fmoe -amb",
     NULL, "leave it out: kmoed and \"kmoe serve\" need no flag for that"},
    {"-mm --mmproj --lora --lora-scaled --embedding --embeddings --rerank --reranking --grammar --grammar-file "
     "--context-shift --mirostat --dry-multiplier --xtc-probability --top-nsigma --top-n-sigma --typical --typical-p",
     NULL, "kmoe has no such feature"},
};

const struct llama_flag *llama_flag_find(const char *argument, size_t length) {
    for (const struct llama_flag *flag = flags; flag < flags + sizeof flags / sizeof *flags; flag++)
        for (const char *word = flag->spellings; *word; word += strspn(word, " ")) {
            size_t size = strcspn(word, " ");
            if (size == length && !memcmp(word, argument, length)) return flag;
            word += size;
        }
    return NULL;
}
