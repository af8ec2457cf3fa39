/* One file's download: under its lock, from where it last stopped, and hashed as it arrives. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <nettle/base16.h>
#include <nettle/nettle-meta.h>
#include <nettle/sha1.h>
#include <nettle/sha2.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/cli/hub/http.h"
#include "client/cli/hub/ranges.h"
#include "client/cli/writing.h"
#include "proto/support/log.h"
#include "proto/support/size.h"

#define LOCK_POLL_SECONDS 0.1
enum { HEADER_RETRIES = 2 };

struct blob {
    struct hub *hub;
    const struct hub_file *file;
    struct transfers *transfers;
    int64_t counted; /* this file's share of transfers->done */
    struct path partial;
    int descriptor;
    const struct nettle_hash *algorithm; /* NULL while only the header is fetched */
    union {
        struct sha1_ctx sha1;
        struct sha256_ctx sha256;
    } hash;
};

static int64_t usable_size(const struct stat *info, const struct hub_file *file) {
    return info->st_size <= file->size ? info->st_size : 0;
}

int64_t blob_resumable(const struct hub *hub, const struct hub_file *file) {
    struct stat info;
    return stat(cache_blob(hub, file, PARTIAL).text, &info) ? 0 : usable_size(&info, file);
}

static void count(struct blob *blob, int64_t bytes) {
    blob->transfers->done += bytes - blob->counted;
    blob->counted = bytes;
}

static bool fail_to_write(const struct blob *blob, struct error *error) {
    return fail(error, "cannot write %s: %s; %s", blob->partial.text, strerror(errno),
                errno == ENOSPC || errno == EDQUOT ? "make room on that disk" : "HF_HUB_CACHE can name another place");
}

/* git hashes a header before the content. */
static void start_hash(struct blob *blob) {
    bool large = hub_is_hash(blob->file->hash, 64);
    blob->algorithm = large ? &nettle_sha256 : &nettle_sha1;
    blob->algorithm->init(&blob->hash);
    char header[32];
    int length = snprintf(header, sizeof header, "blob %" PRId64, blob->file->size);
    if (!large) blob->algorithm->update(&blob->hash, (size_t)length + 1, (const uint8_t *)header);
}

static bool hash_is_right(struct blob *blob) {
    uint8_t digest[SHA256_DIGEST_SIZE];
    char digits[2 * SHA256_DIGEST_SIZE + 1] = "";
    blob->algorithm->digest(&blob->hash, blob->algorithm->digest_size, digest);
    base16_encode_update(digits, blob->algorithm->digest_size, digest);
    return !strcmp(digits, blob->file->hash);
}

static bool hash_earlier_part(struct blob *blob, int64_t size, struct error *error) {
    uint8_t *buffer = malloc(MIB);
    bool ok = buffer || fail_memory(error);
    blob->transfers->checking++;
    for (int64_t at = 0; ok && at < size;) {
        ssize_t got = pread(blob->descriptor, buffer, MIN(MIB, size - at), at);
        if (got > 0) blob->algorithm->update(&blob->hash, (size_t)got, buffer);
        at += got;
        ok = got > 0 ||
             fail(error, "cannot read %s: %s; remove it", blob->partial.text, got ? strerror(errno) : "it shrank");
        ok = ok && (!hub_gives_up(blob->hub) || fail(error, "interrupted"));
    }
    blob->transfers->checking--;
    free(buffer);
    return ok;
}

/* Some network file systems grant every lock. Two downloads then write the same bytes at the same places. */
static bool take_bytes(void *context, int64_t offset, struct span bytes, struct error *error) {
    struct blob *blob = context;
    for (size_t at = 0; at < bytes.length;) {
        ssize_t written = pwrite(blob->descriptor, bytes.bytes + at, bytes.length - at, offset + (off_t)at);
        if (written < 0) return fail_to_write(blob, error);
        at += (size_t)written;
    }
    if (blob->algorithm) blob->algorithm->update(&blob->hash, bytes.length, (const uint8_t *)bytes.bytes);
    count(blob, offset + (int64_t)bytes.length);
    return true;
}

static bool fetch(struct blob *blob, int64_t start, int64_t end, int retries, struct error *error) {
    if (!start && ftruncate(blob->descriptor, 0)) return fail_to_write(blob, error);
    struct range_request request = {blob->hub,  blob->file, start, end, retries, &blob->transfers->spare_jobs,
                                    take_bytes, blob};
    return ranges_fetch(&request, error);
}

static bool fill_from(struct blob *blob, int64_t start, struct error *error) {
    start_hash(blob);
    count(blob, start);
    return hash_earlier_part(blob, start, error) && fetch(blob, start, blob->file->size, INT_MAX, error);
}

/* The header stays as the start of the download. A failure is only warned of, since the download will meet it again if
 * it lasts. */
static bool fill_header(struct blob *blob, struct error *error) {
    struct array bytes = {0};
    bool ok = true;
    while (ok && !blob->transfers->header_failed) {
        int64_t have = blob_resumable(blob->hub, blob->file);
        int64_t need = have ? header_read(blob->descriptor, blob->file, &bytes) : FIRST_HEADER_BYTES;
        if (need <= have) break;
        ok = fetch(blob, have, MIN(blob->file->size, MAX(need, 2 * have)), HEADER_RETRIES, error);
        if (blob_resumable(blob->hub, blob->file) <= have) break;
    }
    free(bytes.items);
    if (ok || hub_gives_up(blob->hub)) return ok;
    if (!atomic_exchange(&blob->transfers->header_failed, true)) log_warning("%s", error->message);
    return true;
}

/* What an earlier run left may be at fault, after a power cut, and so it earns a second try. */
static bool fill(struct blob *blob, struct error *error) {
    struct stat info;
    if (fstat(blob->descriptor, &info)) return fail_to_write(blob, error);
    for (int64_t start = usable_size(&info, blob->file);; start = 0) {
        if (!fill_from(blob, start, error)) return false;
        if (hash_is_right(blob)) return true;
        if (!start) break;
        log_warning("%s has the wrong checksum after resuming; downloading it from the start", blob->file->path);
    }
    unlink(blob->partial.text);
    return fail(error,
                "%s arrived with the wrong checksum, and was discarded; try again, and check any proxy or mirror",
                blob->file->path);
}

/* A seek past the longest file that a file system can hold fails, as past 4 GiB on FAT32. */
static bool check_fits(const struct blob *blob, struct error *error) {
    return lseek(blob->descriptor, blob->file->size, SEEK_SET) >= 0 || errno != EINVAL ||
           fail(error, "%s has %s, which is more than a file can have in %s; set HF_HUB_CACHE to another disk",
                blob->file->path, size_format(blob->file->size).text, blob->hub->cache.text);
}

/* It is closed before it is renamed, as some CIFS servers demand. */
static bool write_blob(struct blob *blob, struct error *error) {
    const struct hub_file *file = blob->file;
    bool whole = !blob->transfers->headers_only || !hub_file_is_weights(file) || file->size <= FIRST_HEADER_BYTES;
    blob->descriptor = open(blob->partial.text, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    if (blob->descriptor < 0) return fail_to_write(blob, error);
    bool ok = check_fits(blob, error) && (whole ? fill : fill_header)(blob, error) &&
              (!whole || sync_file(blob->descriptor) || fail_to_write(blob, error));
    if (close(blob->descriptor) && ok) ok = fail_to_write(blob, error);
    if (ok && whole && rename(blob->partial.text, cache_blob(blob->hub, file, "").text))
        ok = (errno == ENOENT && cache_has(blob->hub, file)) || fail_to_write(blob, error);
    if (!ok && !blob->counted) unlink(blob->partial.text);
    return ok;
}

/* A file system without locks is no reason to stop. */
static bool take_lock(struct blob *blob, int lock, struct error *error) {
    while (flock(lock, LOCK_EX | LOCK_NB) && errno == EWOULDBLOCK) {
        count(blob, MAX(blob->counted, blob_resumable(blob->hub, blob->file)));
        blob->transfers->kept_waiting++;
        bool patient = http_pause(blob->hub, LOCK_POLL_SECONDS);
        blob->transfers->kept_waiting--;
        if (!patient) return fail(error, "interrupted");
    }
    return true;
}

bool blob_download(struct hub *hub, const struct hub_file *file, int64_t counted, struct transfers *transfers,
                   struct error *error) {
    struct blob blob = {hub, file, transfers, counted, .partial = cache_blob(hub, file, PARTIAL)};
    struct path path = cache_lock(hub, file);
    int lock = open(path.text, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0664);
    if (lock < 0)
        return fail(error, "cannot open %s: %s; HF_HUB_CACHE can name another place", path.text, strerror(errno));
    fchmod(lock, 0664); /* for the others who share the cache */
    bool ok = take_lock(&blob, lock, error) && (cache_has(hub, file) || write_blob(&blob, error));
    if (ok && cache_has(hub, file)) count(&blob, file->size);
    close(lock);
    return ok;
}
