/* The settings of PLE and of Engram. GGUF has both under ple.*, with the hash's constants as lists. */
#include <inttypes.h>
#include <stdlib.h>

#include "daemon/checkpoint/families/family.h"
#include "daemon/checkpoint/families/ngram_seeds.h"
#include "kernels/ngram.h"

/* NULL if no layer has a table. config.json counts them from `first`. */
static struct ngram_tables *read_layers(const struct settings *s, struct description *d, const char *key, int first) {
    struct setting_integers ids = setting_integers(s, key, "ple.layers");
    if (s->metadata) first = 0;
    bool sound = ids.count <= MAX_NGRAM_LAYERS;
    for (int64_t i = 0; sound && i < ids.count; i++)
        sound = setting_integer_at(ids, i) >= first && setting_integer_at(ids, i) - first < d->layers;
    if (!sound)
        setting_refuse_size(s, key, "ple.layers", "it must list at most %d layers, from %d to %d", MAX_NGRAM_LAYERS,
                            first, first + d->layers - 1);
    if (!sound || !ids.count) return NULL;
    if (!(d->ngram = calloc(1, sizeof *d->ngram))) faults_add(s->faults, "out of memory");
    for (int layer = 0; d->ngram && layer < d->layers; layer++)
        for (int64_t i = 0; i < ids.count; i++)
            if (setting_integer_at(ids, i) == first + layer && ngram_layer_index(d->ngram, layer) < 0)
                d->ngram->layers[d->ngram->layer_count++].layer = layer;
    return d->ngram;
}

static int count_up_to(const struct settings *s, const char *key, const char *gguf_key, double usual, int min,
                       int64_t max) {
    int count = setting_count(s, key, gguf_key, s->metadata ? REQUIRED : usual, min);
    if (count <= max) return count;
    setting_refuse_size(s, key, gguf_key, "kmoe's limit is %" PRId64, max);
    return min;
}

static void read_heads(const struct settings *s, struct ngram_tables *t, const char *size_key, int usual_size,
                       const char *heads_key) {
    t->size = count_up_to(s, size_key, "ple.ngram_size", usual_size, 2, MAX_NGRAM_SIZE);
    t->heads_per_size = count_up_to(s, heads_key, "ple.heads_per_ngram", 8, 1, MAX_NGRAM_HEADS / (t->size - 1));
    t->heads = t->heads_per_size * (t->size - 1);
    t->image_token = -1;
}

static int32_t read_token(const struct settings *s, const struct description *d, const char *key,
                          const char *gguf_key) {
    int64_t token = setting_integer_at(setting_integers(s, key, gguf_key), 0);
    if (token >= 0 && token < d->vocabulary) return (int32_t)token;
    setting_refuse(s, key, gguf_key, "the n-gram hash needs a token there, below %" PRId64, d->vocabulary);
    return 0;
}

static void read_gguf_constants(const struct settings *s, struct ngram_tables *t) {
    static const char *const keys[NGRAM_CONSTANTS] = {"ple.layer_multipliers", "ple.head_offsets",
                                                      "ple.head_vocab_sizes"};
    for (int kind = 0; kind < NGRAM_CONSTANTS; kind++) {
        struct setting_integers list = setting_integers(s, NULL, keys[kind]);
        int64_t each = kind == NGRAM_MULTIPLIERS ? t->size : t->heads;
        bool sound = list.count == each * t->layer_count;
        for (int64_t i = 0; sound && i < list.count; i++) {
            struct ngram_layer *l = &t->layers[i / each];
            int64_t *values[NGRAM_CONSTANTS] = {l->multipliers, l->head_offsets, l->head_rows};
            sound = (values[kind][i % each] = setting_integer_at(list, i)) >= 0;
        }
        if (!sound && !s->faults->sizes_unknown)
            setting_refuse_size(s, NULL, keys[kind], "it must list %" PRId64 " whole numbers", each * t->layer_count);
    }
}

static void seed_heads(const struct settings *s, struct ngram_tables *t, const char *key, double usual) {
    double min = setting_positive(s, key, NULL, usual);
    if (min > INT32_MAX)
        setting_refuse_size(s, key, NULL, "kmoe's limit is %d", INT32_MAX);
    else
        ngram_seed_heads(t, (int64_t)min);
}

static void dismiss(const struct settings *s, const char *const *keys) {
    for (; *keys; keys++) setting_dismiss(s, *keys, NULL);
}

static void seed_ple(const struct settings *s, const struct description *d, struct ngram_tables *t) {
    int width = setting_count(s, "ple_embed_dim", NULL, (double)d->hidden, 1);
    t->row_values = width / t->heads;
    if (width % t->heads || t->row_values > MAX_NGRAM_ROW_VALUES)
        setting_refuse_size(s, "ple_embed_dim", NULL, "it must be shared equally by %d heads, with at most %d for each",
                            t->heads, MAX_NGRAM_ROW_VALUES);
    t->folder_parts = setting_count(s, "split_ngram_parts", NULL, 512, 1);
    seed_heads(s, t, "ngram_vocab_size_base", 20e6);
    struct setting_integers seed = setting_integers(s, "seed", NULL);
    ngram_seed_ple(t, d->vocabulary, seed.count ? setting_integer_at(seed, 0) : 1234);
}

void configure_ple(const struct settings *s, struct blueprint *b) {
    struct description *d = b->description;
    dismiss(s, (const char *const[]){"ngram_size", "heads_per_ngram", "ple_conv_kernel_size", "ple_embed_dim", "seed",
                                     "split_ngram_parts", "ngram_vocab_size_base", "make_ngram_vocab_size_divisible_by",
                                     NULL});
    struct ngram_tables *t = read_layers(s, d, "ple_layer_ids", 1);
    if (!t) return;
    read_heads(s, t, "ngram_size", 3, "heads_per_ngram");
    t->taps = count_up_to(s, "ple_conv_kernel_size", "ple.conv_kernel", 4, 1, MAX_NGRAM_TAPS);
    t->pad = read_token(s, d, "eos_token_id", "ple.eos_token_id");
    t->restarts = true;
    struct settings outer = *s;
    outer.config = b->checkpoint->config;
    t->image_token = (int32_t)setting_integer_at(setting_integers(&outer, "image_token_id", "ple.image_token_id"), 0);
    if (!s->metadata) return seed_ple(s, d, t);
    t->row_values = count_up_to(s, NULL, "embedding_length_per_layer_input", REQUIRED, 1, MAX_NGRAM_ROW_VALUES);
    read_gguf_constants(s, t);
}

static void read_token_map(const struct settings *s, const struct description *d, struct ngram_tables *t) {
    struct setting_integers map = setting_integers(s, NULL, "engram.token_map");
    bool sound = map.count == d->vocabulary;
    if (sound && !(t->token_map = calloc(map.count, sizeof *t->token_map)))
        return faults_add(s->faults, "out of memory");
    for (int64_t token = 0; sound && token < map.count; token++) {
        int64_t id = setting_integer_at(map, token);
        sound = id >= 0 && id < map.count;
        t->token_map[token] = (int32_t)id;
        if (sound && id >= t->compressed_vocabulary) t->compressed_vocabulary = (int)id + 1;
    }
    if (!sound)
        setting_refuse(s, NULL, "engram.token_map", "it must list an id for each of the %" PRId64 " tokens",
                       d->vocabulary);
}

void configure_engram(const struct settings *s, struct blueprint *b) {
    struct description *d = b->description;
    dismiss(s, (const char *const[]){"engram_max_ngram_size", "engram_n_heads", "engram_head_dim", "engram_vocab_size",
                                     "engram_compressed_vocab_size", "engram_num_embeddings", NULL});
    struct ngram_tables *t = read_layers(s, d, "engram_layer_ids", 0);
    if (!t) return;
    read_heads(s, t, "engram_max_ngram_size", 4, "engram_n_heads");
    t->row_values = count_up_to(s, "engram_head_dim", "embedding_length_per_layer_input", 256, 1, MAX_NGRAM_ROW_VALUES);
    t->pad = read_token(s, d, "engram_pad_token_id", "engram.pad_token_id");
    if (s->metadata) {
        read_gguf_constants(s, t);
        return read_token_map(s, d, t);
    }
    t->compressed_vocabulary = setting_count(s, "engram_compressed_vocab_size", NULL, REQUIRED, 1);
    seed_heads(s, t, "engram_vocab_size", REQUIRED);
    ngram_seed_engram(t);
}
