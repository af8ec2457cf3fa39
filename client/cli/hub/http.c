/* GET requests to the hub, with its token, and tried again where that may help. */
#include "client/cli/hub/http.h"

#include <ctype.h>
#include <curl/curl.h>
#include <inttypes.h>
#include <math.h>
#include <strings.h>
#include <unistd.h>

#include "client/cli/terminal.h"
#include "proto/support/clock.h"
#include "proto/support/log.h"
#include "proto/support/size.h"

#define FIRST_PAUSE 0.25
#define LONGEST_PAUSE 30.0
/* The hub counts requests over five minutes. */
#define LONGEST_RATE_LIMIT 310.0
#define LOG_IN "set HF_TOKEN, or run \"hf auth login\""
enum { LISTING_RETRIES = 3 };

enum outcome { DONE, TRY_AGAIN, GIVE_UP };

struct attempt {
    struct hub *hub;
    struct download *download;
    struct error *error;
    CURL *curl;
    int64_t position; /* of the next byte that arrives, or -1 before the first */
    double heard;     /* when the last arrived */
    bool refused;     /* by this side, which has set the error */
    double wait;      /* seconds that the hub asks for */
    char detail[CURL_ERROR_SIZE];
};

struct path http_url(const struct hub *hub, const char *middle, const char *path, bool keep_slashes) {
    char escaped[3 * HUB_PATH_ROOM], *to = escaped;
    for (const uint8_t *at = (const uint8_t *)path; *at; at++) {
        bool plain = (*at < 0x80 && isalnum(*at)) || strchr("-._~", *at) || (keep_slashes && *at == '/');
        to += snprintf(to, 4, plain ? "%c" : "%%%02X", *at);
    }
    *to = '\0';
    return path_of("%s/%s/%s", hub->endpoint, middle, escaped);
}

bool http_pause(const struct hub *hub, double seconds) {
    for (double end = clock_seconds() + seconds; !hub_gives_up(hub) && clock_seconds() < end;) usleep(20000);
    return !hub_gives_up(hub);
}

static bool same_part(CURLU *a, CURLU *b, CURLUPart part) {
    char *x = NULL, *y = NULL;
    bool same = !curl_url_get(a, part, &x, CURLU_DEFAULT_PORT) && !curl_url_get(b, part, &y, CURLU_DEFAULT_PORT) &&
                !strcasecmp(x, y);
    curl_free(x);
    curl_free(y);
    return same;
}

static bool is_the_hub(const struct hub *hub, const char *url) {
    CURLU *a = curl_url(), *b = curl_url();
    bool same = a && b && !curl_url_set(a, CURLUPART_URL, hub->endpoint, 0) &&
                !curl_url_set(b, CURLUPART_URL, url, 0) && same_part(a, b, CURLUPART_SCHEME) &&
                same_part(a, b, CURLUPART_HOST) && same_part(a, b, CURLUPART_PORT);
    curl_url_cleanup(a);
    curl_url_cleanup(b);
    return same;
}

/* Of the last response; "" if it has none. */
static const char *header(CURL *curl, const char *name) {
    struct curl_header *found;
    return curl_easy_header(curl, name, 0, CURLH_HEADER, -1, &found) ? "" : found->value;
}

static long status_of(CURL *curl) {
    long status = 0;
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
    return status;
}

/* A server that ignores Range starts at 0. */
static bool find_start(struct attempt *attempt) {
    const char *range = header(attempt->curl, "Content-Range");
    attempt->position = status_of(attempt->curl) != 206   ? 0
                        : strncasecmp(range, "bytes ", 6) ? -1
                                                          : strtoll(range + 6, NULL, 10);
    return (attempt->position >= 0 && attempt->position <= attempt->download->received) ||
           fail(attempt->error, "asked for %s from byte %" PRId64 ", the server sent \"%s\"; check any proxy or mirror",
                attempt->download->what, attempt->download->received, excerpt(range).text);
}

static bool deliver(struct attempt *attempt, struct span bytes) {
    struct download *download = attempt->download;
    if (attempt->position < 0 && !find_start(attempt)) return false;
    int64_t known = download->received - attempt->position;
    attempt->position += (int64_t)bytes.length;
    if (download->size >= 0 && attempt->position > download->size)
        return fail(attempt->error, "%s is longer than the %s that the hub lists; check any proxy or mirror",
                    download->what, size_format(download->size).text);
    if (known >= (int64_t)bytes.length) return true;
    if (!download->take(download, span_slice(bytes, (size_t)known, bytes.length), attempt->error)) return false;
    download->received = attempt->position;
    return true;
}

static size_t on_bytes(char *bytes, size_t size, size_t count, void *context) {
    struct attempt *attempt = context;
    attempt->refused = !deliver(attempt, (struct span){bytes, size * count});
    attempt->heard = clock_seconds();
    return attempt->refused ? 0 : size * count;
}

static int on_tick(void *context, curl_off_t total, curl_off_t done, curl_off_t to_send, curl_off_t sent) {
    (void)total, (void)done, (void)to_send, (void)sent;
    const struct attempt *attempt = context;
    return hub_gives_up(attempt->hub) || clock_seconds() - attempt->heard > attempt->hub->stall_seconds;
}

static const char *certificates(void) {
    static const char *const names[] = {"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        if (variable(names[i])) return variable(names[i]);
    return NULL;
}

/* libcurl reads the proxy variables, and sends no credentials after a redirect to another scheme, host or port. */
static void configure(struct attempt *attempt) {
    const struct hub *hub = attempt->hub;
    const struct download *download = attempt->download;
    CURL *curl = attempt->curl;
    const char *protocols = strncmp(hub->endpoint, "https:", 6) ? "http,https" : "https";
    curl_easy_setopt(curl, CURLOPT_URL, download->url);
    curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, protocols);
    curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
    curl_easy_setopt(curl, CURLOPT_MAXREDIRS, 10L);
    curl_easy_setopt(curl, CURLOPT_FAILONERROR, 1L);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "kmoe/" KMOE_VERSION);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 512L * 1024);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, attempt->detail);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_bytes);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, attempt);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_tick);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, attempt);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
    if (certificates()) curl_easy_setopt(curl, CURLOPT_CAINFO, certificates());
    if (download->size < 0) curl_easy_setopt(curl, CURLOPT_ACCEPT_ENCODING, "");
    if (download->received) curl_easy_setopt(curl, CURLOPT_RANGE, path_of("%" PRId64 "-", download->received).text);
    if (!*hub->token || !is_the_hub(hub, download->url)) return;
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, hub->token);
}

bool http_explain_gate(const struct hub *hub, struct error *error) {
    const char *repository = hub->name->repository;
    return fail(error, "%s is gated: accept its terms at %s/%s, %s", repository, hub->endpoint, repository,
                *hub->token ? "as the owner of your token, and let that token read gated repositories"
                            : "and then " LOG_IN);
}

/* From Retry-After, or from the hub's RateLimit, as in `"api";r=0;t=55`. */
static enum outcome explain_rate_limit(struct attempt *attempt) {
    curl_off_t after = 0;
    curl_easy_getinfo(attempt->curl, CURLINFO_RETRY_AFTER, &after);
    const char *reset = strstr(header(attempt->curl, "RateLimit"), ";t=");
    attempt->wait = after > 0 ? (double)after : reset ? (double)strtol(reset + 3, NULL, 10) : 0;
    error_set(attempt->error, "the hub has had too many requests from you%s; %s",
              attempt->wait > 0 ? path_of(", and takes more in %.0f s", attempt->wait).text : "",
              *attempt->hub->token ? "try later, or with fewer --jobs" : "a token raises the limit: " LOG_IN);
    return attempt->wait <= LONGEST_RATE_LIMIT ? TRY_AGAIN : GIVE_UP;
}

/* To those who may not see it, the hub does not say whether a repository exists. */
static enum outcome explain_status(struct attempt *attempt, long status) {
    const struct hub *hub = attempt->hub;
    const char *repository = hub->name->repository;
    struct excerpt code = excerpt(header(attempt->curl, "X-Error-Code"));
    struct excerpt words = excerpt(header(attempt->curl, "X-Error-Message"));
    bool about_repository = !strcmp(code.text, "RepoNotFound") || (!*hub->commit && (status == 401 || status == 404));
    if (status == 429) return explain_rate_limit(attempt);
    if (!strcmp(code.text, "GatedRepo"))
        http_explain_gate(hub, attempt->error);
    else if (!strcmp(code.text, "RevisionNotFound"))
        error_set(attempt->error, "%s has no branch, tag or commit \"%s\"; check --revision", repository,
                  hub->name->revision);
    else if (status == 401 && *hub->token)
        error_set(attempt->error, "%s does not accept your token; make a new one, and " LOG_IN, hub->endpoint);
    else if (about_repository)
        error_set(attempt->error, "%s has no model %s, or it is private; check the name, %s", hub->endpoint, repository,
                  *hub->token ? "and that your token may read it" : "and for a private one " LOG_IN);
    else
        error_set(attempt->error, "cannot get %s: %s answered with status %ld%s%s; %s", attempt->download->what,
                  hub->endpoint, status, *words.text ? ", " : "", words.text,
                  status >= 500 ? "try again later" : "check the name, your access to it, and any proxy or mirror");
    return status >= 500 || status == 408 ? TRY_AGAIN : GIVE_UP;
}

static enum outcome explain_failure(struct attempt *attempt, CURLcode code) {
    const struct hub *hub = attempt->hub;
    struct excerpt cause = excerpt(*attempt->detail ? attempt->detail : curl_easy_strerror(code));
    if (code == CURLE_OK) cause = excerpt("it ended early");
    if (code == CURLE_ABORTED_BY_CALLBACK) cause = excerpt(path_of("nothing came for %g s", hub->stall_seconds).text);
    bool trust = code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE;
    error_set(attempt->error, "cannot get %s from %s: %s%s", attempt->download->what, hub->endpoint, cause.text,
              trust          ? "; name your proxy's or mirror's certificates in SSL_CERT_FILE"
              : hub->reached ? ""
                             : "; check the network, or set https_proxy, or HF_ENDPOINT for a mirror");
    bool lasting =
        trust || code == CURLE_UNSUPPORTED_PROTOCOL || code == CURLE_URL_MALFORMAT || code == CURLE_TOO_MANY_REDIRECTS;
    return lasting || !hub->reached ? GIVE_UP : TRY_AGAIN;
}

/* Link: <URL>; rel="next" */
static char *find_next_page(CURL *curl) {
    const char *links = header(curl, "Link"), *relation = strstr(links, "rel=\"next\"");
    const char *start = relation ? memrchr(links, '<', (size_t)(relation - links)) : NULL;
    return start ? strndup(start + 1, strcspn(start + 1, ">")) : NULL;
}

static enum outcome perform(struct attempt *attempt) {
    struct download *download = attempt->download;
    configure(attempt);
    CURLcode code = curl_easy_perform(attempt->curl);
    long status = status_of(attempt->curl);
    if (status) attempt->hub->reached = true;
    if (attempt->refused) return GIVE_UP;
    if (hub_gives_up(attempt->hub)) return error_set(attempt->error, "interrupted"), GIVE_UP;
    if (status >= 400) return explain_status(attempt, status);
    if (download->received == download->size) return DONE;
    if (code || download->size >= 0) return explain_failure(attempt, code);
    download->next_page = find_next_page(attempt->curl);
    return DONE;
}

bool http_get(struct hub *hub, struct download *download, struct error *error) {
    int retries = hub->options->retries;
    if (download->size < 0 && retries > LISTING_RETRIES) retries = LISTING_RETRIES;
    for (int fruitless = 0;;) {
        if (download->size < 0) download->received = 0;
        int64_t before = download->received;
        struct attempt attempt = {hub, download, error, curl_easy_init(), .position = -1, .heard = clock_seconds()};
        if (!attempt.curl) return fail_memory(error);
        enum outcome outcome = perform(&attempt);
        curl_easy_cleanup(attempt.curl);
        fruitless = download->size >= 0 && download->received > before ? 0 : fruitless + 1;
        if (outcome != TRY_AGAIN || fruitless > retries) return outcome == DONE;
        double pause = fmax(attempt.wait, fruitless ? fmin(ldexp(FIRST_PAUSE, fruitless - 1), LONGEST_PAUSE) : 0);
        log_warning("%s; trying again%s", error->message, pause >= 1 ? path_of(" in %.0f s", pause).text : "");
        if (!http_pause(hub, pause)) return fail(error, "interrupted");
    }
}
