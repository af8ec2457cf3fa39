/* The tokens of texts that were tokenized lately. Each half is a table of chains, and then their entries. */
#include "client/text/chat/token_cache.h"

#include <xxhash.h>

enum { MIN_TEXT_BYTES = 32, BYTES_PER_CHAIN = 256, MAX_HALF_BYTES = 1 << 30 };

/* The text follows the ids. */
struct cached_text {
    uint64_t hash;
    uint32_t next; /* the offset of the chain's next entry, or 0 */
    uint32_t length, count, flags;
    struct cache_salt salt;
    int32_t ids[];
};

void token_cache_init(struct token_cache *cache, const struct kmoe_tokenizer *tokenizer, size_t bytes) {
    size_t half = bytes / 2 < MAX_HALF_BYTES ? bytes / 2 : MAX_HALF_BYTES;
    *cache = (struct token_cache){tokenizer, .half_bytes = half - half % (2 * (size_t)BYTES_PER_CHAIN)};
    arc4random_buf(&cache->seed, sizeof cache->seed);
    pthread_mutex_init(&cache->lock, NULL);
}

void token_cache_free(struct token_cache *cache) {
    free(cache->halves[0]);
    free(cache->halves[1]);
    pthread_mutex_destroy(&cache->lock);
}

static uint32_t *chain_of(const struct token_cache *cache, char *half, uint64_t hash) {
    return (uint32_t *)half + hash % (cache->half_bytes / BYTES_PER_CHAIN);
}

static const struct cached_text *find(const struct token_cache *cache, char *half, const struct cached_text *key,
                                      struct span text) {
    for (uint32_t at = half ? *chain_of(cache, half, key->hash) : 0; at;) {
        const struct cached_text *entry = (const struct cached_text *)(half + at);
        if (entry->hash == key->hash && entry->length == key->length && entry->flags == key->flags &&
            !memcmp(&entry->salt, &key->salt, sizeof key->salt) &&
            !memcmp(entry->ids + entry->count, text.bytes, text.length))
            return entry;
        at = entry->next;
    }
    return NULL;
}

static void store(struct token_cache *cache, const struct cached_text *key, struct span text, const int32_t *ids,
                  size_t count) {
    size_t table = cache->half_bytes / BYTES_PER_CHAIN * sizeof(uint32_t);
    size_t size = (sizeof *key + count * sizeof *ids + text.length + 7) / 8 * 8;
    if (table + size > cache->half_bytes) return;
    if (!cache->halves[0] || cache->used + size > cache->half_bytes) {
        char *emptied = cache->halves[1] ? cache->halves[1] : malloc(cache->half_bytes);
        if (!emptied) return;
        cache->halves[1] = cache->halves[0];
        cache->halves[0] = memset(emptied, 0, table);
        cache->used = table;
    }
    uint32_t *chain = chain_of(cache, cache->halves[0], key->hash);
    struct cached_text *entry = memcpy(cache->halves[0] + cache->used, key, sizeof *key);
    entry->next = *chain;
    entry->count = (uint32_t)count;
    memcpy(entry->ids, ids, count * sizeof *ids);
    memcpy(entry->ids + count, text.bytes, text.length);
    *chain = (uint32_t)cache->used;
    cache->used += size;
}

bool token_cache_encode(struct token_cache *cache, const struct cache_salt *salt, struct span text, unsigned flags,
                        struct array *ids, struct error *error) {
    if (!text.length) return true;
    if (text.length < MIN_TEXT_BYTES || text.length > cache->half_bytes)
        return !tokenizer_encode(cache->tokenizer, text, flags, ids, error);
    uint64_t seed = XXH3_64bits_withSeed(salt, sizeof *salt, cache->seed);
    const struct cached_text key = {XXH3_64bits_withSeed(text.bytes, text.length, seed),
                                    .length = (uint32_t)text.length, .flags = flags, .salt = *salt};
    size_t start = ids->count;
    pthread_mutex_lock(&cache->lock);
    const struct cached_text *newer = find(cache, cache->halves[0], &key, text);
    const struct cached_text *found = newer ? newer : find(cache, cache->halves[1], &key, text);
    bool ok = !found || array_append(ids, found->ids, found->count, sizeof(int32_t), error);
    pthread_mutex_unlock(&cache->lock);
    if (!ok || newer) return ok;
    if (!found && tokenizer_encode(cache->tokenizer, text, flags, ids, error)) return false;
    pthread_mutex_lock(&cache->lock);
    store(cache, &key, text, (const int32_t *)ids->items + start, ids->count - start);
    pthread_mutex_unlock(&cache->lock);
    return true;
}
