/* A model's name on the hub, and which of the hub's words are safe in a path. */
#include "client/cli/hub/name.h"

#include <curl/curl.h>
#include <fnmatch.h>
#include <limits.h>
#include <strings.h>
#include <utf8proc.h>

#include "client/cli/places.h"
#include "client/cli/terminal.h"

#define WORD "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-."
enum { MAX_WORD_LENGTH = 96 };

bool has_suffix(const char *text, const char *suffix) {
    return strlen(text) >= strlen(suffix) && !strcasecmp(text + strlen(text) - strlen(suffix), suffix);
}

bool hub_is_hash(const char *text, int digits) {
    return text && strspn(text, "0123456789abcdef") == (size_t)digits && !text[digits];
}

bool hub_path_is_safe(const char *path) {
    if (strlen(path) >= HUB_PATH_ROOM) return false;
    for (const char *at = path; *at;) {
        int32_t character;
        utf8proc_ssize_t length = utf8proc_iterate((const uint8_t *)at, -1, &character);
        if (length < 0 || character == '\\' || utf8proc_category(character) == UTF8PROC_CATEGORY_CC) return false;
        at += length;
    }
    for (const char *at = path;; at++) {
        size_t length = strcspn(at, "/");
        if (length > NAME_MAX || (length <= 2 && strspn(at, ".") == length)) return false;
        at += length;
        if (!*at) return true;
    }
}

static bool skip(char **text, const char *prefix) {
    bool found = !strncasecmp(*text, prefix, strlen(prefix));
    if (found) *text += strlen(prefix);
    return found;
}

/* Moves past the hub's address, if the text starts with it. A mirror's counts too. */
static bool skip_site(char **text) {
    const char *endpoint = variable("HF_ENDPOINT");
    char *at = *text;
    if (endpoint && skip(&at, endpoint) && (at[-1] == '/' || skip(&at, "/"))) return *text = at, true;
    at = *text;
    if (!skip(&at, "https://")) skip(&at, "http://");
    skip(&at, "www.");
    return (skip(&at, "huggingface.co/") || skip(&at, "hf.co/")) && (*text = at);
}

/* "--" would let two repositories share a folder of the cache. */
static bool is_word(const char *word) {
    size_t length = word ? strlen(word) : 0;
    return length && length <= MAX_WORD_LENGTH && strspn(word, WORD) == length && !strchr("-.", word[0]) &&
           !strchr("-.", word[length - 1]) && !strstr(word, "--") && !strstr(word, "..");
}

static void copy_decoded(char to[HUB_PATH_ROOM], const char *text) {
    char *plain = curl_easy_unescape(NULL, text, 0, NULL);
    snprintf(to, HUB_PATH_ROOM, "%s", plain ? plain : text);
    curl_free(plain);
}

/* Takes the revision from the start of REVISION[/PATH]. A pull request's, refs/pr/N, has slashes of its own. */
static void read_revision(char **rest, struct hub_name *name) {
    char *start = *rest;
    if (!skip(rest, "refs/pr/")) skip(rest, "refs/convert/");
    strsep(rest, "/");
    copy_decoded(name->revision, start);
}

/* Any file but a GGUF one stands for its folder. */
static void read_path(char *path, bool folder, struct hub_name *name) {
    if (!path) return;
    if (!folder && !has_suffix(path, ".gguf")) *(strrchr(path, '/') ? strrchr(path, '/') : path) = '\0';
    copy_decoded(name->quant, path);
}

/* What follows ORG/NAME in an address: tree/REVISION[/FOLDER], or blob or resolve and /REVISION/FILE. */
static bool read_page(char *rest, struct hub_name *name) {
    bool folder = skip(&rest, "tree/");
    if (!folder && !skip(&rest, "blob/") && !skip(&rest, "resolve/") && !skip(&rest, "raw/")) return false;
    read_revision(&rest, name);
    read_path(rest, folder, name);
    return true;
}

/* What follows ORG/NAME in hf://ORG/NAME[@REVISION][/PATH]. `mark` is its first character. */
static void read_uri(char mark, char *rest, struct hub_name *name) {
    if (mark == '@')
        read_revision(&rest, name);
    else if (read_page(rest, name))
        return;
    read_path(rest, rest && fnmatch("*.@(safetensors|json|jinja|model|md|txt)", rest, FNM_EXTMATCH), name);
}

/* `*pinned` is whether it has an @REVISION. */
static bool read_name(char *text, struct hub_name *name, bool *pinned) {
    text += strspn(text, " \t");
    bool uri = skip(&text, "hf://"), address = !uri && skip_site(&text);
    if (uri) skip(&text, "models/");
    if ((uri || address) && !fnmatch("@(datasets|spaces|kernels|buckets)/*", text, FNM_EXTMATCH)) return false;
    if (address) text[strcspn(text, "?#")] = '\0';
    for (char *end = text + strlen(text); end > text && strchr("/ \t\r\n", end[-1]);) *--end = '\0';
    char *quant = text, *rest = strsep(&quant, ":");
    const char *organisation = strsep(&rest, "/");
    if (!rest) return false;
    char mark = rest[strcspn(rest, "/@")];
    const char *model = strsep(&rest, "/@");
    if (!is_word(organisation) || !is_word(model)) return false;
    *pinned = mark == '@';
    if (rest && uri)
        read_uri(mark, rest, name);
    else if (*pinned)
        copy_decoded(name->revision, rest);
    else if (rest && !(address && read_page(rest, name)))
        return false;
    snprintf(name->repository, sizeof name->repository, "%s/%s", organisation, model);
    snprintf(name->folder, sizeof name->folder, "models--%s--%s", organisation, model);
    char *late = quant && !*pinned && !has_suffix(quant, ".gguf") ? strrchr(quant, '@') : NULL;
    if (late) {
        *late = '\0';
        *pinned = true;
        copy_decoded(name->revision, late + 1);
    }
    if (!quant || !strcasecmp(quant, "latest")) return true;
    snprintf(name->quant, sizeof name->quant, "%s", quant);
    return *quant;
}

bool hub_name_parse(const char *text, const char *revision, struct hub_name *name, struct error *error) {
    *name = (struct hub_name){.revision = "main"};
    struct path copy = path_of("%s", text);
    bool pinned;
    if (!read_name(copy.text, name, &pinned) || (*name->quant && !hub_path_is_safe(name->quant)))
        return fail(error,
                    "\"%s\" is not the name of a model on the hub; write ORG/NAME[@REVISION][:QUANT], as in "
                    "unsloth/Qwen3-30B-A3B-GGUF:Q4_K_M%s",
                    excerpt(text).text,
                    strcasestr(text, "http") && strstr(text, "://") ? ", and name any other hub in HF_ENDPOINT" : "");
    if (revision && pinned && strcmp(revision, name->revision) != 0)
        return fail(error, "the name has the revision \"%s\", and --revision is \"%s\"; give one",
                    excerpt(name->revision).text, excerpt(revision).text);
    if (revision) snprintf(name->revision, sizeof name->revision, "%s", revision);
    return hub_path_is_safe(name->revision) ||
           fail(error, "the revision \"%s\" is not a branch, a tag or a commit", excerpt(name->revision).text);
}
