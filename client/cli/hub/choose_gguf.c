/* Which files of a GGUF repository are the quantisation that was asked for. */
#include <fnmatch.h>
#include <stdio.h>
#include <strings.h>

#include "client/cli/hub/session.h"
#include "proto/support/log.h"
#include "proto/support/sidecar.h"
#include "proto/support/size.h"

#define DIGITS "[0-9][0-9][0-9][0-9][0-9]"

/* About 4 bits a weight, the best first. */
static const char *const defaults[] = {"Q4_K_M",    "UD-Q4_K_XL", "UD-Q4_K_M", "MXFP4", "MXFP4_MOE",
                                       "Q4_K",      "Q4_K_S",     "IQ4_XS",    "Q4_0",  "Q4_K_XL",
                                       "UD-IQ4_XS", "UD-Q4_K_S",  "IQ4_NL",    "NVFP4"};

/* One model: a file, or the parts of a split one. */
struct offer {
    const char *path; /* of its first listed file */
    struct file_part part;
    struct quant_label label;
    int64_t size;
    enum gguf_role role;
};

enum name_match { MATCH_NONE, MATCH_WORD, MATCH_LABEL, MATCH_FILE, MATCH_PATH, MATCH_VERBATIM };

struct file_part part_of(const char *path) {
    const char *dot = strrchr(path, '.');
    struct file_part whole = {(int)(dot ? (size_t)(dot - path) : strlen(path)), 1, 1, false};
    int stem_length = whole.stem_length - (int)strlen("-00001-of-00002");
    if (stem_length < 0 || fnmatch("-" DIGITS "-of-" DIGITS ".*", path + stem_length, 0)) return whole;
    return (struct file_part){stem_length, (int)strtol(path + stem_length + 1, NULL, 10),
                              (int)strtol(path + stem_length + 10, NULL, 10), true};
}

struct hub_file *choose_parts(struct hub *hub, const char *path, struct error *error) {
    struct file_part part = part_of(path);
    struct hub_file *file = listing_find(hub, path);
    file->wanted = true;
    for (int number = part.split ? part.count : 0; number >= 1; number--) {
        struct path name =
            path_of("%.*s-%05d-of-%05d%s", part.stem_length, path, number, part.count, strrchr(path, '.'));
        if (!(file = listing_find(hub, name.text))) {
            error_set(error, "%s is missing%s", name.text,
                      hub->reached ? " from the repository; its upload may be under way, so try later" : "");
            return NULL;
        }
        file->wanted = true;
    }
    return file;
}

static struct offer offer_of(const char *path) {
    return (struct offer){path, part_of(path), gguf_quant_label(path), 0, gguf_role_of(path)};
}

static bool same_stem(const struct offer *a, const struct offer *b) {
    return a->part.stem_length == b->part.stem_length && !strncmp(a->path, b->path, a->part.stem_length);
}

/* The listing is sorted, so a model's parts follow one another. */
static bool list_offers(const struct hub *hub, struct array *offers, struct error *error) {
    bool ok = true;
    for (size_t i = 0; ok && i < hub->files.count; i++) {
        const struct hub_file *file = hub_file_at(hub, i);
        if (gguf_role_of(file->path) == GGUF_ROLE_NONE) continue;
        struct offer offer = offer_of(file->path);
        struct offer *last = offers->count ? (struct offer *)offers->items + offers->count - 1 : NULL;
        offer.size = file->size;
        if (last && same_stem(last, &offer) && offer.part.split && last->part.count == offer.part.count)
            last->size += file->size;
        else
            ok = array_append(offers, &offer, 1, sizeof offer, error);
    }
    return ok;
}

/* An underscore after it goes on with the same name: Q4_K is not Q4_K_M. */
static bool has_word(const char *path, const char *quant) {
    for (const char *at = path; (at = strcasestr(at, quant)); at++)
        if ((at == path || strchr("-._/", at[-1])) && strchr("-./", at[strlen(quant)])) return true;
    return false;
}

/* A sidecar answers only to its whole name. */
static enum name_match match_of(const struct offer *offer, const char *quant) {
    if (!strcmp(offer->path, quant)) return MATCH_VERBATIM;
    struct file_part named =
        has_suffix(quant, ".gguf") ? part_of(quant) : (struct file_part){.stem_length = (int)strlen(quant)};
    struct path stem = path_of("%.*s", offer->part.stem_length, offer->path);
    struct path wanted = path_of("%.*s", named.stem_length, quant);
    bool same_parts = !named.count || named.count == offer->part.count;
    if (same_parts && !strcasecmp(stem.text, wanted.text)) return MATCH_PATH;
    if (same_parts && !strcasecmp(basename(stem.text), wanted.text)) return MATCH_FILE;
    if (offer->role == GGUF_ROLE_SIDECAR) return MATCH_NONE;
    if (!*quant || !strcasecmp(offer->label.text, quant)) return MATCH_LABEL;
    return has_word(stem.text, quant) ? MATCH_WORD : MATCH_NONE;
}

/* A whole name beats all else. Otherwise a certain model beats a possible sidecar, and then the closer match wins. */
static int rank_of(const struct offer *offer, enum name_match match) {
    return (match >= MATCH_FILE || offer->role == GGUF_ROLE_MODEL ? MATCH_VERBATIM : 0) + (int)match;
}

/* NULL unless one model matches best. Some are uploaded both whole and split, and then the whole file wins. */
static const struct offer *find_offer(const struct array *offers, const char *quant, enum name_match min,
                                      bool *several) {
    const struct offer *best = NULL;
    int best_rank = 0;
    *several = false;
    for (size_t i = 0; i < offers->count; i++) {
        const struct offer *offer = (const struct offer *)offers->items + i;
        enum name_match match = match_of(offer, quant);
        int rank = rank_of(offer, match);
        if (match < min || rank < best_rank) continue;
        *several = best && rank == best_rank && (*several || !same_stem(best, offer));
        best_rank = rank;
        best = offer;
    }
    return *several ? NULL : best;
}

static size_t count_offers(const struct array *offers, enum gguf_role min) {
    size_t count = 0;
    for (size_t i = 0; i < offers->count; i++) count += ((const struct offer *)offers->items)[i].role >= min;
    return count;
}

static const struct offer *find_default(const struct array *offers) {
    bool several;
    const struct offer *offer = find_offer(offers, "", MATCH_LABEL, &several);
    several = false;
    for (size_t i = 0; !offer && !several && i < sizeof defaults / sizeof *defaults; i++) {
        offer = find_offer(offers, defaults[i], MATCH_LABEL, &several);
        if (offer && offer->role != GGUF_ROLE_MODEL && count_offers(offers, GGUF_ROLE_MODEL)) offer = NULL;
    }
    return offer;
}

static int compare_sizes(const void *a, const void *b) {
    int64_t x = ((const struct offer *)a)->size, y = ((const struct offer *)b)->size;
    return (x > y) - (x < y);
}

/* Each choice by a name that selects it. */
static void append_choices(struct array *offers, struct error *error) {
    qsort(offers->items, offers->count, sizeof(struct offer), compare_sizes);
    for (size_t i = 0; i < offers->count; i++) {
        const struct offer *offer = (const struct offer *)offers->items + i;
        if (offer->role == GGUF_ROLE_SIDECAR) continue;
        bool several;
        bool by_label = *offer->label.text && find_offer(offers, offer->label.text, MATCH_LABEL, &several) == offer;
        size_t used = strlen(error->message), room = sizeof error->message - used;
        if (room < 2 * (size_t)HUB_PATH_ROOM) {
            snprintf(error->message + used, room, "\n  and %zu larger", offers->count - i);
            return;
        }
        snprintf(error->message + used, room, "\n  %10s  %s", size_format(offer->size).text,
                 by_label ? offer->label.text : offer->path);
    }
}

static bool explain_none(const struct hub *hub, struct error *error) {
    const char *repository = hub->name->repository;
    if (!hub->reached) return fail(error, "its weights are missing");
    if (folder_is_offered(hub))
        return fail(error,
                    "%s has safetensors and no GGUF files; leave out \":%s\" (kmoed's --quant quantises while it "
                    "loads), or name a GGUF repository",
                    repository, hub->name->quant);
    return fail(error,
                "%s has no weights that kmoed reads; choose a repository with .gguf files, or with config.json and "
                ".safetensors files",
                repository);
}

static const struct offer *pick(struct hub *hub, struct array *offers, struct error *error) {
    const char *quant = hub->name->quant, *repository = hub->name->repository;
    bool several = true;
    const struct offer *offer = *quant ? find_offer(offers, quant, MATCH_WORD, &several) : find_default(offers);
    size_t models = count_offers(offers, GGUF_ROLE_UNSURE);
    if (offer && !*quant && models > 1 && hub->reached)
        log_info("taking %s; %s:QUANT chooses another", *offer->label.text ? offer->label.text : offer->path,
                 repository);
    if (offer) {
        hub->inexact = *quant && rank_of(offer, match_of(offer, quant)) < MATCH_VERBATIM + MATCH_LABEL;
        return offer;
    }
    if (!models) return explain_none(hub, error), NULL;
    error_set(error, "%s has %s%s%s; choose one of these, as in %s:QUANT", hub->reached ? repository : "the cache",
              several ? "several models" : "no ", several && *quant ? " that match " : "", quant, repository);
    append_choices(offers, error);
    return NULL;
}

bool choose_gguf(struct hub *hub, struct error *error) {
    struct array offers = {0};
    const struct offer *offer = list_offers(hub, &offers, error) ? pick(hub, &offers, error) : NULL;
    hub->first = offer ? choose_parts(hub, offer->path, error) : NULL;
    free(offers.items);
    return hub->first != NULL;
}

/* kmoed looks in the model's folder and in the one above it, and in the drafters' folders of each. */
static bool is_beside(const char *model, const char *path) {
    size_t length = (size_t)(basename(path) - path);
    struct path folder = path_folder(path);
    if (length && is_drafter_folder(basename(folder.text))) length -= strlen(basename(folder.text)) + 1;
    return !strncmp(model, path, length) && fnmatch("*/*/*", model + length, 0);
}

/* An MTP layer costs less than any other drafter. */
static bool suits_better(const char *model, const char *path, const char *other) {
    if (gguf_may_be_mtp(path) != gguf_may_be_mtp(other)) return gguf_may_be_mtp(path);
    return mtp_file_rank(model, path) > mtp_file_rank(model, other);
}

void choose_mtp(struct hub *hub) {
    struct array offers = {0};
    struct error ignored;
    const char *model = hub->first->path;
    const struct offer *best = NULL;
    int64_t model_size = 0;
    for (size_t i = 0; i < hub->files.count; i++) model_size += hub_file_at(hub, i)->wanted * hub_file_at(hub, i)->size;
    if (gguf_role_of(model) == GGUF_ROLE_SIDECAR || !list_offers(hub, &offers, &ignored)) offers.count = 0;
    for (size_t i = 0; i < offers.count; i++) {
        const struct offer *offer = (const struct offer *)offers.items + i;
        /* Whole models have MTP in their names too, and the smallest is a tenth of the largest. */
        bool small = offer->role == GGUF_ROLE_SIDECAR || offer->size < model_size / 10;
        if (small && gguf_may_draft(offer->path) && is_beside(model, offer->path) &&
            (!best || suits_better(model, offer->path, best->path)))
            best = offer;
    }
    hub->mtp = best ? listing_find(hub, best->path) : NULL;
    if (best && !choose_parts(hub, best->path, &ignored)) forgo_mtp(hub);
    free(offers.items);
}

void forgo_mtp(struct hub *hub) {
    struct offer mtp = offer_of(hub->mtp->path);
    for (size_t i = 0; i < hub->files.count; i++) {
        struct offer other = offer_of(hub_file_at(hub, i)->path);
        if (same_stem(&mtp, &other)) hub_file_at(hub, i)->wanted = false;
    }
    hub->mtp = NULL;
}
