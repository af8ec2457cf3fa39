/* The files of a repository at one commit: as the hub lists them, or those that the cache has. */
#include <fts.h>
#include <json.h>
#include <sys/stat.h>

#include "client/cli/hub/http.h"
#include "client/cli/terminal.h"
#include "proto/support/json.h"
#include "proto/support/log.h"
#include "proto/support/size.h"

#define PAGE_LIMIT (64 * MIB)
#define FILE_LIMIT (16384 * GIB)
enum { MAX_PAGES = 1000, MAX_FILES = 200000 };

static int compare_files(const void *a, const void *b) {
    return strcmp(((const struct hub_file *)a)->path, ((const struct hub_file *)b)->path);
}

static void sort_files(struct hub *hub) {
    if (hub->files.count) qsort(hub->files.items, hub->files.count, sizeof(struct hub_file), compare_files);
}

struct hub_file *listing_find(const struct hub *hub, const char *path) {
    struct hub_file key = {.path = (char *)path};
    return hub->files.count ? bsearch(&key, hub->files.items, hub->files.count, sizeof key, compare_files) : NULL;
}

void listing_free(struct hub *hub) {
    for (size_t i = 0; i < hub->files.count; i++) free(hub_file_at(hub, i)->path);
    free(hub->files.items);
    hub->files = (struct array){0};
}

static bool add_file(struct hub *hub, const char *path, const char *hash, int64_t size, struct error *error) {
    if (hub->files.count == MAX_FILES)
        return fail(error, "%s has more than %d files, which no model needs", hub->name->repository, MAX_FILES);
    if (!array_reserve(&hub->files, 1, sizeof(struct hub_file), error)) return false;
    struct hub_file *file = hub_file_at(hub, hub->files.count);
    *file = (struct hub_file){.path = strdup(path), .size = size};
    if (!file->path) return fail_memory(error);
    snprintf(file->hash, sizeof file->hash, "%s", hash);
    hub->files.count++;
    return true;
}

static bool take_page(struct download *download, struct span bytes, struct error *error) {
    struct array *body = download->context;
    body->count = (size_t)download->received;
    if (body->count + bytes.length > PAGE_LIMIT)
        return fail(error, "%s is more than %s; check HF_ENDPOINT", download->what, size_format(PAGE_LIMIT).text);
    return array_append(body, bytes.bytes, bytes.length, 1, error);
}

/* NULL sets the error. */
static struct json_object *get_json(struct hub *hub, const char *url, enum json_type type, char **next_page,
                                    struct error *error) {
    struct array body = {0};
    struct path what = path_of("the list of files of %s", hub->name->repository);
    struct download download = {
        url, what.text, .size = -1, .retries = hub->listing_retries, .take = take_page, .context = &body};
    bool ok = http_get(hub, &download, error) && array_append(&body, "", 1, 1, error);
    http_close(&download);
    struct json_object *value = ok ? json_tokener_parse(body.items) : NULL;
    free(body.items);
    if (next_page)
        *next_page = download.next_page;
    else
        free(download.next_page);
    if (json_object_is_type(value, type)) return value;
    if (ok) error_set(error, "%s does not answer as a model hub does; check HF_ENDPOINT and any proxy", hub->endpoint);
    json_object_put(value);
    return NULL;
}

static bool fetch_commit(struct hub *hub, struct error *error) {
    struct path middle = path_of("api/models/%s/revision", hub->name->repository);
    struct json_object *about =
        get_json(hub, http_url(hub, middle.text, hub->name->revision, false).text, json_type_object, NULL, error);
    if (!about) return false;
    const char *commit = json_string_or(about, "sha", "");
    bool ok =
        hub_is_hash(commit, 40) && (!hub_is_hash(hub->name->revision, 40) || !strcmp(commit, hub->name->revision));
    if (ok)
        snprintf(hub->commit, sizeof hub->commit, "%s", commit);
    else
        error_set(error, "%s gives \"%s\" as the commit of %s, which it cannot be; check HF_ENDPOINT", hub->endpoint,
                  excerpt(commit).text, hub->name->revision);
    json_object_put(about);
    return ok;
}

static bool add_entry(struct hub *hub, struct json_object *entry, struct error *error) {
    if (strcmp(json_string_or(entry, "type", ""), "file") != 0) return true;
    const char *path = json_string_or(entry, "path", "");
    if (!hub_path_is_safe(path)) {
        log_warning("the hub lists \"%s\", which is not a safe path; it is left out", excerpt(path).text);
        return true;
    }
    struct json_object *large = json_object_object_get(entry, "lfs"), *stored = large ? large : entry;
    struct json_object *size = json_object_object_get(stored, "size");
    const char *hash = json_string_or(stored, "oid", "");
    int64_t bytes = json_object_is_type(size, json_type_int) ? json_object_get_int64(size) : -1;
    if (*hash == '*') return http_explain_gate(hub, error); /* hidden from those who have not passed the gate */
    if (!hub_is_hash(hash, large ? 64 : 40) || bytes < 0 || bytes > FILE_LIMIT)
        return fail(error, "%s lists %s without a valid checksum and size; check HF_ENDPOINT", hub->endpoint, path);
    return add_file(hub, path, hash, bytes, error);
}

static bool fetch_files(struct hub *hub, struct error *error) {
    struct path middle = path_of("api/models/%s/tree", hub->name->repository);
    char *url = strdup(
        path_of("%s?recursive=true&expand=false", http_url(hub, middle.text, hub->name->revision, false).text).text);
    bool ok = url || fail_memory(error);
    for (int pages = 1; ok && url; pages++) {
        char *next = NULL;
        struct json_object *page = get_json(hub, url, json_type_array, &next, error);
        ok = page != NULL;
        for (size_t i = 0; ok && i < json_object_array_length(page); i++)
            ok = add_entry(hub, json_object_array_get_idx(page, i), error);
        if (ok && next && (pages == MAX_PAGES || !strcmp(next, url)))
            ok = fail(error, "the list of files of %s never ends; check HF_ENDPOINT", hub->name->repository);
        json_object_put(page);
        free(url);
        url = next;
    }
    free(url);
    sort_files(hub);
    return ok;
}

/* Some mirrors list only branches, and a branch may move meanwhile. */
bool listing_fetch(struct hub *hub, struct error *error) {
    if (!fetch_commit(hub, error)) return false;
    struct path first = path_of("%s", hub->commit);
    return fetch_files(hub, error) && fetch_commit(hub, error) &&
           (!strcmp(first.text, hub->commit) ||
            fail(error, "%s changed while its files were listed; try again", hub->name->repository));
}

bool listing_from_cache(struct hub *hub, struct error *error) {
    if (!cache_read_ref(hub)) return fail(error, "it has not been downloaded");
    struct path top = cache_snapshot(hub, NULL);
    FTS *walk = fts_open((char *[]){top.text, NULL}, FTS_LOGICAL, NULL);
    bool ok = walk || fail_memory(error);
    for (const FTSENT *entry; ok && (entry = fts_read(walk));) {
        if (entry->fts_info != FTS_F || !entry->fts_level) continue;
        const char *path = entry->fts_path + strlen(top.text) + 1;
        if (hub_path_is_safe(path)) ok = add_file(hub, path, "", entry->fts_statp->st_size, error);
    }
    if (walk) fts_close(walk);
    sort_files(hub);
    return ok;
}
