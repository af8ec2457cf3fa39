/* Gets the daemon's tokenizer, through a cache of files named by their content's hash. The cache only saves time: a
 * file that is missing, damaged or unwritable is passed over in silence. */
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "client/lib/connection.h"
#include "client/text/tokenizer.h"

enum { HASH_DIGITS = 32, MAX_TOKENIZER_BYTES = 1 << 30 };

static bool cache_path(const char *hash, char path[static PATH_MAX]) {
    if (strlen(hash) != HASH_DIGITS || strspn(hash, "0123456789abcdef") != HASH_DIGITS) return false;
    const char *cache = secure_getenv("XDG_CACHE_HOME"), *home = secure_getenv("HOME");
    bool given = cache && *cache == '/';
    if (!given && (!home || *home != '/')) return false;
    return snprintf(path, PATH_MAX, "%s/%skmoe/tokenizers/%s", given ? cache : home, given ? "" : ".cache/", hash) <
           PATH_MAX;
}

static bool has_hash(const uint8_t *bytes, size_t size, const char *hash) {
    XXH128_hash_t value = XXH3_128bits(bytes, size);
    char digits[HASH_DIGITS + 1];
    snprintf(digits, sizeof digits, "%016" PRIx64 "%016" PRIx64, value.high64, value.low64);
    return !strcmp(digits, hash);
}

static Kmoe__Tokenizer *cache_read(const char *hash) {
    char path[PATH_MAX];
    int file = cache_path(hash, path) ? open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK) : -1;
    if (file < 0) return NULL;
    struct stat info;
    size_t size = !fstat(file, &info) && info.st_size <= MAX_TOKENIZER_BYTES ? (size_t)info.st_size : 0;
    uint8_t *bytes = size ? malloc(size) : NULL;
    bool whole = bytes && read(file, bytes, size) == (ssize_t)size && has_hash(bytes, size, hash);
    Kmoe__Tokenizer *message = whole ? kmoe__tokenizer__unpack(NULL, size, bytes) : NULL;
    free(bytes);
    close(file);
    return message;
}

/* Under its final name, so that a kill leaves no stray file: readers know one that is cut short by its hash. */
static void write_file(char *path, const uint8_t *bytes, size_t size) {
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
    unlink(path);
    int file = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (file < 0) return;
    bool written = write(file, bytes, size) == (ssize_t)size;
    if (close(file) || !written) unlink(path);
}

static void cache_write(const char *hash, const Kmoe__Tokenizer *message) {
    char path[PATH_MAX];
    size_t size = kmoe__tokenizer__get_packed_size(message);
    uint8_t *bytes = cache_path(hash, path) ? malloc(size) : NULL;
    if (bytes && has_hash(bytes, kmoe__tokenizer__pack(message, bytes), hash)) write_file(path, bytes, size);
    free(bytes);
}

static enum kmoe_result download(struct kmoe *client, Kmoe__Tokenizer **message) {
    Kmoe__DescribeRequest body = KMOE__DESCRIBE_REQUEST__INIT;
    Kmoe__Request request = KMOE__REQUEST__INIT;
    request.body_case = KMOE__REQUEST__BODY_DESCRIBE;
    request.describe = &body;
    Kmoe__Reply *reply;
    enum kmoe_result result = connection_ask(client, &request, KMOE__REPLY__BODY_DESCRIPTION, &reply);
    if (result) return result;
    Kmoe__Description *description = reply->description;
    *message = description->tokenizer;
    description->tokenizer = NULL;
    if (!*message)
        result = connection_fail(client, KMOE_UNSUPPORTED, "%s",
                                 *description->tokenizer_error ? description->tokenizer_error
                                                               : "the model has no tokenizer");
    else if (description->model)
        cache_write(description->model->tokenizer_hash, *message);
    kmoe__reply__free_unpacked(reply, NULL);
    return result;
}

enum kmoe_result kmoe_tokenizer_open(struct kmoe *client, struct kmoe_tokenizer **tokenizer) {
    *tokenizer = NULL;
    const Kmoe__Status *status;
    enum kmoe_result result = connection_status(client, &status);
    if (result) return result;
    Kmoe__Tokenizer *message = status->model ? cache_read(status->model->tokenizer_hash) : NULL;
    if (!message) result = download(client, &message);
    if (result) return result;
    *tokenizer = tokenizer_create(message, &client->error);
    return *tokenizer ? KMOE_OK : KMOE_FAILED;
}
