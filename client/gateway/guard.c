/* Who may use the gateway: API keys, and the names in Host and Origin. */
#include "client/gateway/guard.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <nettle/memops.h>
#include <nettle/sha2.h>
#include <strings.h>

#include "proto/support/size.h"

_Static_assert(DIGEST_BYTES == SHA256_DIGEST_SIZE, "a digest is SHA-256's");

static struct span trimmed(struct span text) {
    while (text.length && isspace((unsigned char)text.bytes[0])) text.bytes++, text.length--;
    while (text.length && isspace((unsigned char)text.bytes[text.length - 1])) text.length--;
    return text;
}

static bool is_printable(struct span text) {
    for (size_t i = 0; i < text.length; i++)
        if (!isgraph((unsigned char)text.bytes[i])) return false;
    return true;
}

struct digest digest_of(const struct span *parts, size_t count) {
    struct sha256_ctx state;
    struct digest digest;
    sha256_init(&state);
    for (size_t i = 0; i < count; i++) {
        sha256_update(&state, sizeof parts[i].length, (const uint8_t *)&parts[i].length);
        sha256_update(&state, parts[i].length, (const uint8_t *)parts[i].bytes);
    }
    sha256_digest(&state, sizeof digest.bytes, digest.bytes);
    return digest;
}

/* Digests all have one length, so that comparing them tells nothing of a key's. */
static struct client_identity identify(const struct guard *guard, struct span key) {
    struct client_identity identity = {.digest = digest_of(&key, 1)};
    const struct digest *known = guard->keys.items;
    for (size_t i = 0; i < guard->keys.count; i++)
        identity.key |= (i + 1) * (size_t)memeql_sec(&identity.digest, &known[i], sizeof *known);
    return identity.key ? identity : (struct client_identity){0};
}

bool guard_add_key(struct guard *guard, struct span key, struct error *error) {
    key = trimmed(key);
    if (!key.length || !is_printable(key))
        return fail(error, "a key must be one word of ASCII letters, digits and punctuation, with no spaces");
    if (strchr("\"'", key.bytes[0])) return fail(error, "the key starts with a quote; write it without quotes");
    struct digest digest = digest_of(&key, 1);
    return identify(guard, key).key || array_append(&guard->keys, &digest, 1, sizeof digest, error);
}

bool guard_add_keys(struct guard *guard, struct span text, struct error *error) {
    if (memchr(text.bytes, 0, text.length)) return fail(error, "it holds NUL bytes, as UTF-16 does; save it as UTF-8");
    bool any = false;
    for (size_t start = 0, end, number = 1; start < text.length; start = end + 1, number++) {
        for (end = start; end < text.length && !strchr("\r\n", text.bytes[end]);) end++;
        if (end + 1 < text.length && !memcmp(text.bytes + end, "\r\n", 2)) end++;
        struct span line = trimmed(span_slice(text, start, end));
        if (!line.length || line.bytes[0] == '#') continue;
        if ((any = guard_add_key(guard, line, error))) continue;
        error_prefix(error, "line %zu", number);
        return false;
    }
    return any || fail(error, "it holds no key; write one on each line");
}

/* As people paste it from the address bar, an origin may have a final slash. */
static struct span without_slash(const char *origin) {
    struct span text = span_of(origin);
    if (text.length && origin[text.length - 1] == '/') text.length--;
    return text;
}

bool guard_check_lists(const struct guard *guard, struct error *error) {
    for (int i = 0; i < guard->hosts.count; i++) {
        const char *host = guard->hosts.items[i];
        if (strcmp(host, "*") != 0 && (!*host || strpbrk(host, ":/*, ")))
            return fail(error, "--allow-host: \"%s\" is not one name; write it without a port, as llm.example.org",
                        host);
    }
    for (int i = 0; i < guard->origins.count; i++) {
        const char *origin = guard->origins.items[i], *mark = strstr(origin, "://");
        if (!strcmp(origin, "*")) continue;
        if (!mark || !mark[3] || mark + 3 + strcspn(mark + 3, "/*, ") != origin + without_slash(origin).length)
            return fail(error, "--allow-origin: \"%s\" is not one origin; write it as http://localhost:3000", origin);
    }
    return true;
}

void guard_free(struct guard *guard) {
    array_free(&guard->keys);
}

static bool same_name(struct span text, const char *name) {
    return name && strlen(name) == text.length && !strncasecmp(text.bytes, name, text.length);
}

static bool is_address(int family, struct span name) {
    char text[INET6_ADDRSTRLEN];
    if (name.length >= sizeof text) return false;
    snprintf(text, sizeof text, "%.*s", (int)name.length, name.bytes);
    return inet_pton(family, text, &(struct in6_addr){0}) == 1;
}

static bool is_port(const char *rest) {
    return !*rest || (*rest == ':' && !rest[1 + strspn(rest + 1, "0123456789")]);
}

/* A web page can point a name of its own at this machine, and then counts as its own site. It cannot do so with an
 * address, or with localhost. */
static bool is_known_host(const struct guard *guard, const char *host) {
    if (*host == '[') {
        const char *close = strchr(host, ']');
        return close && is_port(close + 1) && is_address(AF_INET6, (struct span){host + 1, (size_t)(close - host - 1)});
    }
    struct span name = {host, strcspn(host, ":")};
    if (!is_port(host + name.length)) return false;
    if (name.length && host[name.length - 1] == '.') name.length--;
    for (int i = 0; i < guard->hosts.count; i++)
        if (!strcmp(guard->hosts.items[i], "*") || same_name(name, guard->hosts.items[i])) return true;
    return is_address(AF_INET, name) || same_name(name, "localhost") || same_name(name, guard->own_names[0]) ||
           same_name(name, guard->own_names[1]);
}

bool guard_host(const struct guard *guard, const struct request_head *head, struct fault *fault) {
    /* A browser always sends one. */
    if (!head->host || is_known_host(guard, head->host)) return true;
    return refuse(fault, 403, "host_not_allowed",
                  "this gateway does not answer to the name \"%.*s\"; use its address, or start it with --allow-host "
                  "and that name",
                  (int)strnlen(head->host, 100), head->host);
}

/* Behind a proxy, the scheme may be https. */
static bool is_own_origin(const struct request_head *head) {
    size_t scheme = !strncmp(head->origin, "http://", 7) ? 7 : !strncmp(head->origin, "https://", 8) ? 8 : 0;
    return scheme && same_name(span_of(head->origin + scheme), head->host);
}

bool guard_origin(const struct guard *guard, const struct request_head *head, bool *foreign, struct fault *fault) {
    *foreign = false;
    if (!head->origin || is_own_origin(head)) return true;
    for (int i = 0; i < guard->origins.count && *head->origin && is_printable(span_of(head->origin)); i++) {
        const char *allowed = guard->origins.items[i];
        *foreign = !strcmp(allowed, "*") || same_name(without_slash(allowed), head->origin);
        if (*foreign) return true;
    }
    return refuse(fault, 403, "origin_not_allowed",
                  "pages from \"%.100s\" may not use this gateway; start it with --allow-origin and that origin",
                  head->origin);
}

bool guard_key(const struct guard *guard, const struct request_head *head, struct client_identity *identity,
               struct fault *fault) {
    const char *bearer =
        head->authorization && !strncasecmp(head->authorization, "Bearer ", 7) ? head->authorization + 7 : NULL;
    *identity = identify(guard, trimmed(span_of(bearer ? bearer : "")));
    if (!identity->key && head->api_key) *identity = identify(guard, trimmed(span_of(head->api_key)));
    if (!guard->keys.count || identity->key) return true;
    if (bearer || head->api_key)
        return refuse(fault, 401, "invalid_api_key",
                      "the API key is not one of this gateway's; use one from its --api-key-file or $KMOE_API_KEY");
    return refuse(fault, 401, "invalid_api_key",
                  "this gateway needs an API key; send \"Authorization: Bearer KEY\" or \"x-api-key: KEY\"");
}

bool guard_body(const struct guard *guard, uint64_t bytes, struct fault *fault) {
    if (bytes <= (uint64_t)guard->max_body_bytes) return true;
    return refuse(fault, 413, "request_too_large",
                  "the request's body is over %s; send less, or start the gateway with a larger --max-body",
                  size_format(guard->max_body_bytes).text);
}
