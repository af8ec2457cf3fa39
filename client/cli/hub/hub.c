/* A pull's steps: list the repository, choose its files, download them, and record the revision. */
#include <curl/curl.h>

#include "client/cli/hub/session.h"
#include "proto/support/log.h"

static bool choose(struct hub *hub, struct path *model, struct error *error) {
    if (*hub->name->quant || !folder_is_offered(hub)) {
        const struct hub_file *first;
        if (!choose_gguf(hub, &first, error)) return false;
        *model = cache_snapshot(hub, first->path);
        return true;
    }
    struct hub_file *index = hub->reached ? folder_index(hub) : NULL;
    if (index) index->wanted = true;
    *model = cache_snapshot(hub, NULL);
    return (!index || download_wanted(hub, true, error)) && choose_folder(hub, error);
}

bool hub_find(const struct hub_name *name, struct path *model, struct error *error) {
    struct hub hub = {.name = name, .cache = hub_cache_folder()};
    bool found = listing_from_cache(&hub, error) && choose(&hub, model, error);
    listing_free(&hub);
    return found;
}

/* The ref moves last, so the commit that it named stays usable until the new one is whole. */
static bool pull_listed(struct hub *hub, struct path *model, struct error *error) {
    return choose(hub, model, error) && download_wanted(hub, false, error) && cache_write_ref(hub, error);
}

static bool fall_back_on_cache(const struct hub *hub, struct path *model, const struct error *error) {
    struct error absence;
    if (hub->reached || hub->interrupted() || !hub_find(hub->name, model, &absence)) return false;
    log_warning("%s. The copy in the cache is used", error->message);
    return true;
}

bool hub_pull(const struct hub_name *name, const struct pull_options *options, bool (*interrupted)(void),
              struct path *model, struct error *error) {
    if (settings_offline()) {
        if (hub_find(name, model, error)) return true;
        error_prefix(error, "unset HF_HUB_OFFLINE to download %s, which is not whole in %s", name->repository,
                     hub_cache_folder().text);
        return false;
    }
    struct hub hub = {name, options, interrupted, .cache = hub_cache_folder()};
    if (!hub_settings_read(&hub, error)) return false;
    CURLcode code = curl_global_init(CURL_GLOBAL_DEFAULT);
    if (code) return fail(error, "cannot start libcurl: %s", curl_easy_strerror(code));
    bool ok = listing_fetch(&hub, error) ? pull_listed(&hub, model, error) : fall_back_on_cache(&hub, model, error);
    listing_free(&hub);
    curl_global_cleanup();
    return ok;
}

bool hub_path_is_of(const struct hub_name *name, const char *path) {
    struct path snapshots = path_of("/%s/snapshots/", name->folder);
    const char *found = strstr(path, snapshots.text);
    return found && (!*name->quant || gguf_path_matches(found + strlen(snapshots.text), name->quant));
}
