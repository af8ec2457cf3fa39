/* kmoed's options: the one table of them, and the checks that a table cannot express. */
#include "daemon/options.h"

#include <json-c/json.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "daemon/checkpoint/files.h"
#include "daemon/engine/job.h"
#include "proto/support/option.h"
#include "proto/support/size.h"

#define AT(member) offsetof(struct daemon_options, member)

static const struct option_spec table[] = {
    {"model", OPTION_PATH, AT(model), "PATH",
     .help = "A Hugging Face folder, a GGUF file, any part of a split GGUF, or a folder that holds one GGUF model",
     .letter = 'm'},
    {"config", OPTION_PATH, AT(config), "FILE",
     .help = "Read options from a file of NAME = VALUE lines; the command line wins", .command_line_only = true},
    {"listen", OPTION_LIST, AT(access.endpoints), "ENDPOINT",
     .help = "ipc://PATH or tcp://ADDRESS:PORT; may be repeated (default: a socket that kmoe finds by itself)"},
    {"group-access", OPTION_FLAG, AT(access.for_group), .help = "Let the daemon's group use its ipc socket too",
     .fallback = "true"},
    {"secret-key", OPTION_PATH, AT(access.secret_key), "FILE",
     .help = "The daemon's key from \"kmoe keygen\", which TCP needs beyond loopback"},
    {"allowed-keys", OPTION_PATH, AT(access.allowed_keys), "FILE",
     .help = "The public keys of the clients that may connect over TCP"},
    {"max-requests", OPTION_INT, AT(access.max_requests), "N",
     .help = "Maximum number of requests that run or wait; more are refused as busy", .fallback = "1024", .min = 1,
     .max = 16384},
    {"drain", OPTION_REAL, AT(drain_seconds), "SECONDS", .help = "On SIGTERM, how long running requests have to finish",
     .fallback = "1", .max = 3600},
    {"threads", OPTION_INT, AT(placement.threads), "N",
     .help = "CPU threads (default: the physical cores that affinity and the CPU quota allow)", .min = 1, .max = 4096,
     .letter = 't'},
    {"ctx", OPTION_INT, AT(placement.context), "N",
     .help = "Context length of each sequence (default: the model's own, up to 262144, as far as memory allows)",
     .min = 1, .max = 1 << 24, .letter = 'c'},
    {"cache-tokens", OPTION_INT, AT(cache_tokens), "N",
     .help = "Size of the KV cache that all sequences share, in tokens (default: at least --ctx, and more where "
             "memory allows). On a GPU it takes VRAM from cached experts only as it is used, and the rest lies in RAM",
     .min = 1, .max = 1 << 30},
    {"cache-type", OPTION_TEXT, AT(cache_type_text), "TYPE",
     .help = "KV cache type: f16, or q8_0, which takes about half the memory", .fallback = "f16"},
    {"cache-ram", OPTION_SIZE, AT(cache_ram), "SIZE",
     .help = "Maximum RAM for KV pages and states that have left the KV pool. With 0, none stay, and a restart keeps "
             "none either (default: half of what is spare)"},
    {"cache-dir", OPTION_PATH, AT(cache_dir), "DIR",
     .help = "Keep the KV cache in this folder too, so that conversations outlast a stop or a reboot. Prompts can be "
             "recovered from it (default: none)"},
    {"cache-disk", OPTION_SIZE, AT(cache_disk), "SIZE",
     .help = "Maximum size of --cache-dir; the least recently used pages go first, and 0 turns it off (default: 64G)"},
    {"quant", OPTION_TEXT, AT(quant_text), "KIND",
     .help = "Quantise a BF16, F16 or FP8 model while loading it: int4, int8, a mix such as Q5_K_M, or none",
     .fallback = "none"},
    {"rope-scaling", OPTION_TEXT, AT(rope_scaling_text), "KIND",
     .help = "RoPE scaling, to extend the context length as the model card says: yarn or linear, with --rope-scale; "
             "none; or the model card's JSON (default: as the model's files say)"},
    {"rope-scale", OPTION_REAL, AT(rope_scale), "N", .help = "The factor of --rope-scaling", .min = 1, .max = 1 << 16},
    {"yarn-orig-ctx", OPTION_INT, AT(yarn_original), "N",
     .help = "The context length that the model was trained on, for --rope-scaling yarn (default: the model's)",
     .min = 1, .max = 1 << 24},
    {"chunk", OPTION_INT, AT(placement.chunk), "N",
     .help = "Batch size: maximum tokens in one forward pass (default: chosen for the model and the devices)", .min = 1,
     .max = 1 << 16},
    {"sequences", OPTION_INT, AT(placement.sequences), "N",
     .help = "Maximum number of parallel requests; others wait (default: up to 64)", .min = 1, .max = 1024},
    {"states", OPTION_INT, AT(placement.states), "N",
     .help = "Slots for recurrent states, as of Gated DeltaNet; a running request takes two (default: 8, and more "
             "where memory allows)",
     .min = 2, .max = 1 << 16},
    {"no-prefix-cache", OPTION_FLAG, AT(no_prefix_cache),
     .help = "Turn off prefix caching, and prefill each prompt whole"},
    {"speculation", OPTION_TEXT, AT(speculation_text), "KIND",
     .help = "Speculative decoding: lookup for n-gram drafts, mtp for the MTP layer or other drafter, auto for both, "
             "or off",
     .fallback = "auto"},
    {"draft-model", OPTION_PATH, AT(draft_model), "PATH",
     .help = "A file or folder that drafts: an MTP layer, EAGLE-3, DFlash, DSpark, or a small model with the same "
             "vocabulary (default: one that lies beside the model and is shown to be its own)"},
    {"draft-tokens", OPTION_INT, AT(draft_tokens), "N",
     .help = "Draft tokens for each step of speculative decoding (default: as many as make it faster, or none)",
     .min = 1, .max = MAX_DRAFTS},
    {"isa", OPTION_TEXT, AT(isa), "NAME",
     .help = "Force the CPU kernels of one instruction set, as in scalar, avx2 or avx512 (default: the best)"},
    {"shards", OPTION_INT, AT(placement.shards), "N",
     .help = "NUMA shards to split the weights into (default: one for each NUMA node)", .min = 1, .max = 1024},
    {"gpus", OPTION_INT, AT(placement.gpus), "N", .help = "GPUs to use; with 0 the CPU does everything (default: all)",
     .max = MAX_GPUS},
    {"vram", OPTION_TEXT, AT(vram_text), "SIZE[,SIZE...]",
     .help = "Maximum VRAM to use on each GPU, as in 22G or 22G,10G (default: what is free)"},
    {"ram", OPTION_SIZE, AT(placement.ram), "SIZE", .help = "Maximum RAM to use for weights (default: what is free)"},
    {"offload-disk", OPTION_FLAG, AT(placement.offload_disk),
     .help = "Leave the experts that do not fit in memory on disk, and read them as they are needed"},
    {"ngram-table", OPTION_TEXT, AT(ngram_table_text), "PLACE",
     .help = "Where a model's n-gram table (PLE, Engram) is kept: disk, ram, or auto for RAM if plenty is spare",
     .fallback = "auto"},
    {"link-timeout", OPTION_REAL, AT(link_seconds), "SECONDS",
     .help = "Under mpirun, how long another host may be silent before the service ends", .fallback = "15", .min = 1,
     .max = 3600},
    {"rules", OPTION_PATH, AT(rules), "FILE", .help = "A KTransformers optimize-rules file, read for its placement"},
    {"hot-experts", OPTION_TEXT, AT(hot_experts_text), "MODE",
     .help =
         "learn: cache in VRAM the experts that recent tokens use, and go on counting; frozen: cache the most "
         "used by the counts, and change neither, so that replies repeat; off: use neither counts nor measured rates",
     .fallback = "learn"},
    {"expert-counts", OPTION_PATH, AT(expert_counts), "FILE",
     .help = "Where those counts are kept (default: a file for each model in the state directory)"},
    {"deferred-experts", OPTION_INT, AT(deferred_experts), "N",
     .help = "Let a token's N least weighted CPU experts finish during the next layer's attention; it changes results",
     .fallback = "0", .max = 1024},
    {"batch-overlap", OPTION_TEXT, AT(batch_overlap_text), "WHEN",
     .help = "Let two groups of replies take turns on CPU and GPU: on, off, or auto for where the measured rates show "
             "a gain",
     .fallback = "auto"},
    {"no-graphs", OPTION_FLAG, AT(no_graphs), .help = "Launch each GPU kernel by itself, with no CUDA graph"},
    {"vocab-only", OPTION_FLAG, AT(vocab_only), .help = "Serve the tokenizer and chat template, and load no weights"},
    {"plan", OPTION_FLAG, AT(plan), .help = "Print what would go where, and exit; the status is 1 if it does not fit",
     .command_line_only = true},
    {"measure", OPTION_FLAG, AT(measure),
     .help = "Time the CPU and the GPUs now, and keep their rates beside the expert counts. A first start with a GPU "
             "does so by itself",
     .command_line_only = true},
    {"profile", OPTION_FLAG, AT(profile),
     .help = "Load the model, print each operation's time and its share of this machine's limit, and exit",
     .command_line_only = true},
    {"profile-tokens", OPTION_INT, AT(profile_tokens), "N", .help = "The length of the prompt for --profile",
     .fallback = "512", .min = 1, .max = 1 << 24, .command_line_only = true},
    {"json", OPTION_FLAG, AT(json), .help = "Print the plan as JSON", .command_line_only = true},
    {"verbose", OPTION_FLAG, AT(verbose), .help = "Log each request, and more of the start", .letter = 'v'},
    {"help", OPTION_FLAG, AT(help), .help = "Print this, and exit", .letter = 'h', .command_line_only = true},
    {"version", OPTION_FLAG, AT(version), .help = "Print the version, and exit", .command_line_only = true},
    {0},
};

/* A bare "24" is far more likely to mean gigabytes than bytes. */
static bool check_budget(const char *flag, int64_t bytes, struct error *error) {
    if (bytes >= KIB) return true;
    return fail(error, "%s is %s, which holds nothing; give it a unit, as in 24G", flag, size_format(bytes).text);
}

static bool read_vram(char *text, struct placement_options *placement, struct error *error) {
    for (char *item; (item = strsep(&text, ","));) {
        if (placement->vram_count == MAX_GPUS) return fail(error, "--vram has more than %d sizes", MAX_GPUS);
        for (char *end = item + strlen(item); end > item && end[-1] == ' ';) *--end = 0;
        int64_t *bytes = &placement->vram[placement->vram_count++];
        if (!size_parse(item, bytes, error)) {
            error_prefix(error, "--vram");
            return false;
        }
        if (!check_budget("a size in --vram", *bytes, error)) return false;
    }
    return true;
}

static bool read_hot_experts(struct daemon_options *options, struct error *error) {
    static const char *const names[] = {
        [HOT_EXPERTS_LEARN] = "learn", [HOT_EXPERTS_FROZEN] = "frozen", [HOT_EXPERTS_OFF] = "off"};
    for (size_t mode = 0; mode < sizeof names / sizeof *names; mode++) {
        if (strcasecmp(options->hot_experts_text, names[mode]) != 0) continue;
        options->hot_experts = (enum hot_experts)mode;
        return true;
    }
    return fail(error, "--hot-experts is \"%s\"; write learn, frozen or off", options->hot_experts_text);
}

static bool read_cache_type(struct daemon_options *options, struct error *error) {
    const char *text = options->cache_type_text;
    bool bytes = !strcasecmp(text, "q8_0") || !strcasecmp(text, "q8") || !strcasecmp(text, "int8");
    options->placement.cache_type = bytes ? CACHE_Q8 : CACHE_F16;
    return bytes || !strcasecmp(text, "f16") || !strcasecmp(text, "fp16") ||
           fail(error, "--cache-type is \"%s\"; write f16 or q8_0", text);
}

static bool read_quant(struct daemon_options *options, struct error *error) {
    const char *text = options->quant_text;
    if (!strcasecmp(text, "none") || (options->quant = quant_mix_find(text, error))) return true;
    error_prefix(error, "--quant");
    return false;
}

/* Model cards give the object with or without its key around it, and its type under either name. */
static struct json_object *parse_rope_object(const char *text, struct error *error) {
    char *copy = strdup(text);
    struct json_object *whole =
        copy || fail_memory(error) ? json_parse_object(copy, (int64_t)strlen(copy), "--rope-scaling", error) : NULL;
    free(copy);
    if (!whole) return NULL;
    struct json_object *inner = json_object_object_get(whole, "rope_scaling");
    if (!inner) inner = json_object_object_get(whole, "rope_parameters");
    struct json_object *rope = json_object_get(json_object_is_type(inner, json_type_object) ? inner : whole);
    json_object_put(whole);
    if (!json_object_object_get(rope, "rope_type"))
        json_object_object_add(rope, "rope_type", json_object_get(json_object_object_get(rope, "type")));
    return rope;
}

static bool read_rope_scaling(struct daemon_options *options, struct error *error) {
    const char *text = options->rope_scaling_text;
    if (!text)
        return (options->rope_scale == 0 && !options->yarn_original) ||
               fail(error, "--rope-scale and --yarn-orig-ctx go with --rope-scaling");
    const char *object = !strcasecmp(text, "yarn")     ? "{\"rope_type\": \"yarn\"}"
                         : !strcasecmp(text, "linear") ? "{\"rope_type\": \"linear\"}"
                         : !strcasecmp(text, "none")   ? "{\"rope_type\": \"default\"}"
                                                       : text;
    if (!strchr(object, '{'))
        return fail(error, "--rope-scaling is \"%s\"; write yarn, linear, none, or a JSON object in single quotes",
                    text);
    struct json_object *rope = options->rope_scaling = parse_rope_object(object, error);
    if (!rope) return false;
    if (options->rope_scale != 0) json_object_object_add(rope, "factor", json_object_new_double(options->rope_scale));
    if (options->yarn_original)
        json_object_object_add(rope, "original_max_position_embeddings", json_object_new_int(options->yarn_original));
    const char *type = json_object_get_string(json_object_object_get(rope, "rope_type"));
    if (!type) return fail(error, "--rope-scaling has no \"rope_type\", such as \"yarn\"");
    return strcmp(type, "default") == 0 || json_object_object_get(rope, "factor") ||
           fail(error, "--rope-scaling needs a factor; add the one from the model card, as in --rope-scale 4");
}

/* Deferral applies only to passes without drafts, and the number of drafts depends on timing. With both, replies would
 * not be repeatable. */
static bool read_speculation(struct daemon_options *options, struct error *error) {
    static const char *const names[] = {"auto", "off", "lookup", "mtp"};
    for (options->speculation = 0; strcasecmp(options->speculation_text, names[options->speculation]) != 0;
         options->speculation++)
        if (options->speculation == SPECULATION_MTP)
            return fail(error, "--speculation is \"%s\"; write auto, lookup, mtp or off", options->speculation_text);
    if (options->deferred_experts && options->speculation == SPECULATION_AUTO) options->speculation = SPECULATION_OFF;
    return !options->deferred_experts || options->speculation == SPECULATION_OFF ||
           fail(error, "--deferred-experts cannot go with --speculation %s; leave out one of them",
                options->speculation_text);
}

static bool read_ngram_table(struct daemon_options *options, struct error *error) {
    static const char *const names[] = {[NGRAM_AUTO] = "auto", [NGRAM_DISK] = "disk", [NGRAM_RAM] = "ram"};
    enum ngram_place *place = &options->placement.ngram_table;
    for (*place = NGRAM_AUTO; strcasecmp(options->ngram_table_text, names[*place]) != 0; ++*place)
        if (*place == NGRAM_RAM)
            return fail(error, "--ngram-table is \"%s\"; write auto, disk or ram", options->ngram_table_text);
    return true;
}

static bool read_batch_overlap(struct daemon_options *options, struct error *error) {
    static const char *const names[] = {[OVERLAP_AUTO] = "auto", [OVERLAP_ON] = "on", [OVERLAP_OFF] = "off"};
    enum overlap_choice *choice = &options->batch_overlap;
    for (*choice = OVERLAP_AUTO; strcasecmp(options->batch_overlap_text, names[*choice]) != 0; ++*choice)
        if (*choice == OVERLAP_OFF)
            return fail(error, "--batch-overlap is \"%s\"; write auto, on or off", options->batch_overlap_text);
    return true;
}

static bool read_cache_ram(struct daemon_options *options, struct error *error) {
    bool none = !options->cache_ram || options->no_prefix_cache;
    options->placement.cache_ram = none ? CACHE_RAM_NONE : max64(options->cache_ram, 0);
    return options->cache_ram <= 0 || check_budget("--cache-ram", options->cache_ram, error);
}

static bool read_cache_disk(struct daemon_options *options, struct error *error) {
    if (options->cache_disk < 0) options->cache_disk = options->cache_dir ? 64 * GIB : 0;
    if (!options->cache_disk) return true;
    if (!options->cache_dir) return fail(error, "--cache-disk limits a folder; name one with --cache-dir");
    if (!*options->cache_dir) return fail(error, "--cache-dir is empty; name a folder, or leave it out");
    return check_budget("--cache-disk", options->cache_disk, error);
}

static bool check_access(const struct access *access, struct error *error) {
    if (access->endpoints.count > MAX_ENDPOINTS)
        return fail(error, "--listen is given more than %d times", MAX_ENDPOINTS);
    return !access->secret_key == !access->allowed_keys ||
           fail(error, "--secret-key and --allowed-keys go together; give both");
}

static bool interpret(struct daemon_options *options, struct error *error) {
    struct placement_options *placement = &options->placement;
    placement->rules = options->rules;
    placement->cache_tokens = options->cache_tokens;
    if (placement->ram < 0)
        placement->ram = 0;
    else if (!check_budget("--ram", placement->ram, error))
        return false;
    if (!read_vram(options->vram_text, placement, error) || !read_hot_experts(options, error) ||
        !read_cache_type(options, error) || !read_quant(options, error) || !read_rope_scaling(options, error))
        return false;
    if (!read_speculation(options, error) || !read_ngram_table(options, error) || !read_batch_overlap(options, error) ||
        !read_cache_ram(options, error) || !read_cache_disk(options, error) || !check_access(&options->access, error))
        return false;
    placement->moves_experts = options->hot_experts == HOT_EXPERTS_LEARN;
    placement->shares_misses = placement->moves_experts && !options->deferred_experts; /* those are the CPU's */
    if (options->json && !options->plan) return fail(error, "--json goes with --plan");
    if (options->plan && options->vocab_only) return fail(error, "--vocab-only loads no weights, so it has no --plan");
    if (options->profile && (options->plan || options->vocab_only))
        return fail(error, "--profile runs the model, so it does not go with --plan or --vocab-only");
    if (options->model) return true;
    if (options->config) return fail(error, "%s names no model; add a line \"model = PATH\" to it", options->config);
    return fail(error, "no model is named; give one with --model PATH, or see --help");
}

bool daemon_options_read(struct daemon_options *options, int count, char **arguments, struct error *error) {
    *options = (struct daemon_options){.placement = {.gpus = GPUS_ALL, .ram = -1}, .cache_ram = -1, .cache_disk = -1};
    bool given[sizeof table / sizeof *table] = {0};
    if (!options_set_defaults(table, options, error) ||
        !options_parse(table, options, given, &count, arguments, false, error))
        return false;
    if (options->help || options->version) return true;
    if (count) return fail(error, "\"%s\" is not an option; name a model with --model PATH", arguments[0]);
    if (options->config && !options_read_file(table, options, given, options->config, error)) return false;
    return interpret(options, error);
}

void daemon_options_free(struct daemon_options *options) {
    json_object_put(options->rope_scaling);
    options_free(table, options);
}

void daemon_options_print_help(FILE *stream) {
    fputs("Usage: kmoed --model PATH [OPTION...]\n\n"
          "Holds a model in memory and runs it for clients such as kmoe. Sizes take K, M, G or T, powers of 1024.\n\n",
          stream);
    options_print_help(table, stream);
}
