/* A pull's steps: list the repository, choose its files, download them, and record the revision. */
#include <curl/curl.h>

#include "client/cli/hub/session.h"
#include "proto/support/log.h"

enum { LISTING_RETRIES = 3 };

static bool choose(struct hub *hub, struct path *model, struct error *error) {
    if (!*hub->name->quant && pickles_are_offered(hub)) {
        listing_find(hub, "config.json")->wanted = true;
        *model = cache_snapshot(hub, NULL);
        return (!hub->reached || download_wanted(hub, true, error)) && choose_pickles(hub, error);
    }
    if (*hub->name->quant || !folder_is_offered(hub)) {
        if (!choose_gguf(hub, error)) return false;
        *model = cache_snapshot(hub, hub->first->path);
        return true;
    }
    struct hub_file *index = hub->reached ? folder_index(hub) : NULL;
    if (index) index->wanted = true;
    *model = cache_snapshot(hub, NULL);
    return (!index || download_wanted(hub, true, error)) && choose_folder(hub, error);
}

/* A file that a commit lacks if only part of a name matched. The cache notes that once the hub has confirmed the match.
 */
static struct path exact_name(const struct hub *hub) {
    return path_of("%s.gguf", hub->name->quant);
}

enum cached hub_find(const char *cache, const struct hub_name *name, struct path *model, struct error *error) {
    struct hub hub = {.name = name, .cache = path_of("%s", cache)};
    bool found = listing_from_cache(&hub, error) && choose(&hub, model, error);
    listing_free(&hub);
    if (!found) return CACHED_NOT;
    return hub.inexact && !cache_knows_absent(&hub, exact_name(&hub).text) ? CACHED_SIMILAR : CACHED_WHOLE;
}

/* The ref moves last, so the commit that it named stays usable until the new one is whole. */
static bool pull_listed(struct hub *hub, struct path *model, struct error *error) {
    if (!choose(hub, model, error)) return false;
    if (hub->first) choose_mtp(hub);
    if (!download_wanted(hub, false, error)) return false;
    if (hub->inexact) cache_note_absent(hub, exact_name(hub).text);
    return cache_write_ref(hub, error);
}

/* As in huggingface_hub, a whole copy serves at once whenever the hub gives no listing, unless the revision is gone. */
static bool pull_or_use_cache(struct hub *hub, struct path *model, struct error *error) {
    struct error absence;
    bool cached = hub_find(hub->cache.text, hub->name, model, &absence) != CACHED_NOT;
    hub->listing_retries = cached ? 0 : LISTING_RETRIES;
    if (listing_fetch(hub, error)) return pull_listed(hub, model, error);
    if (!cached || hub->no_such_revision || hub->interrupted()) return false;
    log_warning("%s. The copy in the cache is used", error->message);
    return true;
}

bool hub_pull(const struct hub_name *name, const struct pull_options *options, bool (*interrupted)(void),
              struct path *model, struct error *error) {
    struct hub hub = {name, options, interrupted, .cache = hub_cache_folder()};
    if (settings_offline()) {
        if (hub_find(hub.cache.text, name, model, error) != CACHED_NOT) return true;
        error_prefix(error, "unset HF_HUB_OFFLINE to download %s, which is not whole in %s", name->repository,
                     hub.cache.text);
        return false;
    }
    if (!hub_settings_read(&hub, error)) return false;
    CURLcode code = curl_global_init(CURL_GLOBAL_DEFAULT);
    if (code) return fail(error, "cannot start libcurl: %s", curl_easy_strerror(code));
    bool ok = pull_or_use_cache(&hub, model, error);
    listing_free(&hub);
    curl_global_cleanup();
    return ok;
}
