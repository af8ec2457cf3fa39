/* Hashes of samples of a served model's files. A record holds 8 bytes for each file, with 0 for one that is unknown. */
#include "client/cli/local/samples.h"

#include <fcntl.h>
#include <inttypes.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "client/cli/writing.h"

/* A configuration or a tokenizer is hashed whole. Of weights, blocks at even steps show another model or fine-tune. */
enum { BLOCK_BYTES = 64 << 10, MAX_WHOLE_BYTES = 64 << 20, SAMPLED_BLOCKS = 16 };

/* 0 if it cannot be read, or if `changed_ns` is given and is not its ctime. */
static uint64_t hash_samples(const char *path, const int64_t *changed_ns) {
    int descriptor = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (descriptor < 0) return 0;
    struct stat info;
    bool ok = !fstat(descriptor, &info);
    uint64_t hash = 0;
    off_t step = ok && info.st_size > MAX_WHOLE_BYTES ? (info.st_size - BLOCK_BYTES) / SAMPLED_BLOCKS : BLOCK_BYTES;
    for (off_t at = 0; ok && at < info.st_size; at += step) {
        char block[BLOCK_BYTES];
        ssize_t got = pread(descriptor, block, sizeof block, at);
        if ((ok = got > 0)) hash = XXH3_64bits_withSeed(block, (size_t)got, hash);
    }
    ok = ok && !fstat(descriptor, &info) &&
         (!changed_ns || (uint64_t)*changed_ns == (uint64_t)info.st_ctim.tv_sec * 1000000000 + info.st_ctim.tv_nsec);
    close(descriptor);
    return ok ? hash | 1 : 0;
}

static bool find_record(const Kmoe__Model *model, struct path *path) {
    uint64_t key = 0;
    for (size_t i = 0; i < model->n_files; i++) {
        const Kmoe__ModelFile *file = model->files[i];
        uint64_t facts[] = {file->size, file->inode, (uint64_t)file->changed_ns};
        key = XXH3_64bits_withSeed(facts, sizeof facts, key);
    }
    struct error ignored;
    return state_file(path_of("samples/%016" PRIx64, key).text, path, &ignored);
}

void samples_record(const Kmoe__Model *model) {
    struct path path;
    struct replacement record;
    if (!find_record(model, &path) || !access(path.text, F_OK) || !replacement_open(&record, path.text, 0600)) return;
    replacement_sweep(&record);
    for (size_t i = 0; i < model->n_files; i++) {
        uint64_t hash = hash_samples(model->files[i]->path, &model->files[i]->changed_ns);
        fwrite(&hash, sizeof hash, 1, record.stream);
    }
    replacement_close(&record, true);
}

enum sample_match samples_compare(const Kmoe__Model *model, size_t index, const char *path) {
    struct path record;
    int descriptor = find_record(model, &record) ? open(record.text, O_RDONLY | O_CLOEXEC) : -1;
    if (descriptor < 0) return SAMPLE_UNKNOWN;
    uint64_t then = 0;
    bool known = pread(descriptor, &then, sizeof then, (off_t)(index * sizeof then)) == sizeof then && then;
    close(descriptor);
    uint64_t now = known ? hash_samples(path, NULL) : 0;
    return !now ? SAMPLE_UNKNOWN : now == then ? SAMPLE_SAME : SAMPLE_DIFFERENT;
}
