/* What the fuzz targets share. */
#include "tests/fuzz/trials.h"

#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/text/tokenizer.h"
#include "tests/unit/sound.h"

static char scratch[] = "/dev/shm/kmoe-fuzz-XXXXXX";

void require(bool condition) {
    if (!condition) abort();
}

static int remove_file(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind;
    return place->level ? unlink(path) : 0;
}

static void remove_folder(void) {
    rmdir(clear_folder());
}

const char *clear_folder(void) {
    static bool made;
    if (!made) require(mkdtemp(scratch) && atexit(remove_folder) == 0);
    made = true;
    nftw(scratch, remove_file, 1, FTW_PHYS);
    return scratch;
}

static const char *free_path(const char *name) {
    static char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", scratch, name);
    unlink(path);
    return path;
}

const char *put_file(const char *name, const void *bytes, size_t size, int64_t hole) {
    const char *path = free_path(name);
    int file = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    require(file >= 0 && write(file, bytes, size) == (ssize_t)size && ftruncate(file, (int64_t)size + hole) == 0);
    close(file);
    return path;
}

const char *link_file(const char *folder, const char *name) {
    char relative[PATH_MAX], target[PATH_MAX];
    snprintf(relative, sizeof relative, "%s/%s", folder, name);
    const char *path = free_path(name);
    require(realpath(relative, target) && symlink(target, path) == 0);
    return path;
}

void try_tokenizer(const uint8_t *message, size_t size) {
    static const char text[] =
        " The experts' 12345  weights\r\n\n<|im_end|>专家 naïve 🙂 [EOS]<s>aaaaaaaaaaaaaaaa";
    struct error error;
    Kmoe__Tokenizer *unpacked = kmoe__tokenizer__unpack(NULL, size, message);
    struct kmoe_tokenizer *tokenizer = unpacked ? tokenizer_create(unpacked, &error) : NULL;
    const int32_t *ids;
    size_t count, length;
    if (tokenizer && kmoe_tokenize(tokenizer, text, sizeof text - 1,
                                   KMOE_TEXT_PREFIX | KMOE_TEXT_SUFFIX | KMOE_TEXT_CONTROL, &ids, &count) == KMOE_OK) {
        struct kmoe_decoder *decoder = kmoe_decoder_open(tokenizer, KMOE_TEXT_CONTROL);
        for (size_t i = 0; i < count; i++) {
            require(ids[i] >= 0 && (size_t)ids[i] < tokenizer->message->n_piece_lengths);
            kmoe_decode(decoder, ids[i], &length);
        }
        kmoe_decode_end(decoder, &length);
        kmoe_decoder_close(decoder);
    }
    kmoe_tokenizer_close(tokenizer);
}

void try_model(const char *path, struct json_object *rope_scaling) {
    struct description description;
    struct vocabulary vocabulary;
    struct error error = {""};
    struct checkpoint *checkpoint = preflight(path, rope_scaling, &description, &vocabulary, &error);
    require(checkpoint ? description_is_sound(checkpoint, &description) : error.message[0]);
    if (vocabulary.tokenizer) try_tokenizer(vocabulary.tokenizer, vocabulary.tokenizer_size);
    vocabulary_free(&vocabulary);
    description_free(&description);
    checkpoint_close(checkpoint);
}
