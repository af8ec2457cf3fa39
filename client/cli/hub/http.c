/* GET requests to the hub, with its token, and tried again where that may help. */
#include "client/cli/hub/http.h"

#include <ctype.h>
#include <curl/curl.h>
#include <inttypes.h>
#include <math.h>
#include <strings.h>
#include <sys/param.h>
#include <unistd.h>

#include "client/cli/terminal.h"
#include "proto/support/clock.h"
#include "proto/support/log.h"
#include "proto/support/size.h"

#define FIRST_PAUSE 0.25
#define MAX_PAUSE 30.0
/* The hub counts requests over five minutes. */
#define MAX_RATE_LIMIT 310.0
#define LOG_IN "set HF_TOKEN, or run \"hf auth login\""

/* GO_ON is another request at once, with no warning and at no cost in retries. */
enum outcome { DONE, GO_ON, TRY_AGAIN, GIVE_UP };

struct attempt {
    struct hub *hub;
    struct download *download;
    struct error *error;
    CURL *curl;
    int64_t position; /* of the next byte that arrives, or -1 before the first */
    double heard;     /* when the last arrived */
    bool refused;     /* by this side, which has set the error */
    bool sent_token;
    double wait; /* seconds that the hub asks for */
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

static bool gives_up(const struct attempt *attempt) {
    return hub_gives_up(attempt->hub) || (attempt->download->abandoned && *attempt->download->abandoned);
}

static bool check_length(const struct attempt *attempt, int64_t length) {
    const struct download *download = attempt->download;
    return download->size < 0 || length <= download->size ||
           fail(attempt->error, "%s is longer than the %s that the hub lists; check any proxy or mirror",
                download->what, size_format(download->size).text);
}

/* From Content-Range, as in "bytes 100-199/5000". A server that ignores Range starts at 0. */
static bool find_start(struct attempt *attempt) {
    struct download *download = attempt->download;
    const char *range = header(attempt->curl, "Content-Range"), *total = strchr(range, '/');
    bool ranged = status_of(attempt->curl) == 206;
    attempt->position = !ranged ? 0 : strncasecmp(range, "bytes ", 6) ? -1 : strtoll(range + 6, NULL, 10);
    if (attempt->position < 0 || attempt->position > download->received)
        return fail(attempt->error,
                    "asked for %s from byte %" PRId64 ", the server sent \"%s\"; check any proxy or mirror",
                    download->what, download->received, excerpt(range).text);
    if (ranged && total && !check_length(attempt, strtoll(total + 1, NULL, 10))) return false;
    if (download->begin) download->begin(download, ranged);
    return true;
}

static bool deliver(struct attempt *attempt, struct span bytes) {
    struct download *download = attempt->download;
    if (attempt->position < 0 && !find_start(attempt)) return false;
    int64_t first = attempt->position;
    attempt->position += (int64_t)bytes.length;
    if (!check_length(attempt, attempt->position)) return false;
    int64_t last = MIN(attempt->position, download->end);
    if (last <= download->received) return true;
    struct span fresh = span_slice(bytes, (size_t)(download->received - first), (size_t)(last - first));
    if (!download->take(download, fresh, attempt->error)) return false;
    download->received = last;
    return true;
}

/* It hangs up on a server that goes on past the range. */
static size_t on_bytes(char *bytes, size_t size, size_t count, void *context) {
    struct attempt *attempt = context;
    attempt->refused = !deliver(attempt, (struct span){bytes, size * count});
    attempt->heard = clock_seconds();
    return attempt->refused || attempt->position > attempt->download->end ? 0 : size * count;
}

static int on_tick(void *context, curl_off_t total, curl_off_t done, curl_off_t to_send, curl_off_t sent) {
    (void)total, (void)done, (void)to_send, (void)sent;
    const struct attempt *attempt = context;
    return gives_up(attempt) || clock_seconds() - attempt->heard > attempt->hub->stall_seconds;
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
    const char *url = download->storage_url ? download->storage_url : download->url;
    curl_easy_setopt(curl, CURLOPT_URL, url);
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
    if (download->size < 0)
        curl_easy_setopt(curl, CURLOPT_ACCEPT_ENCODING, "");
    else
        curl_easy_setopt(curl, CURLOPT_RANGE,
                         path_of("%" PRId64 "-%" PRId64, download->received, download->end - 1).text);
    attempt->sent_token = *hub->token && !hub->token_refused && is_the_hub(hub, url);
    if (!attempt->sent_token) return;
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, hub->token);
}

static bool explain_token(const struct hub *hub, struct error *error) {
    return fail(error, "%s does not accept your token, and gives %s to nobody without one; make a new one, and " LOG_IN,
                hub->endpoint, hub->name->repository);
}

bool http_explain_gate(const struct hub *hub, struct error *error) {
    const char *repository = hub->name->repository;
    if (hub->token_refused) return explain_token(hub, error);
    return fail(error, "%s is gated: accept its terms at %s/%s, %s", repository, hub->endpoint, repository,
                *hub->token ? "as the owner of your token, and let that token read gated repositories"
                            : "and then " LOG_IN);
}

/* From the hub's RateLimit, as in `"api";r=0;t=55`, if no request remains; or else from Retry-After. */
static double seconds_to_wait(CURL *curl, long status) {
    curl_off_t after = 0;
    curl_easy_getinfo(curl, CURLINFO_RETRY_AFTER, &after);
    const char *limit = status == 429 ? header(curl, "RateLimit") : "", *reset = strstr(limit, ";t=");
    return reset && (after <= 0 || strstr(limit, ";r=0;")) ? (double)strtol(reset + 3, NULL, 10) : (double)after;
}

/* The URL that gave the last response, unless that is the hub's. */
static const char *storage_url_of(const struct attempt *attempt) {
    char *url = NULL;
    curl_easy_getinfo(attempt->curl, CURLINFO_EFFECTIVE_URL, &url);
    return url && !is_the_hub(attempt->hub, url) ? url : NULL;
}

/* The hub refuses an expired token even for a public repository. */
static enum outcome drop_token(struct hub *hub) {
    if (!atomic_exchange(&hub->token_refused, true))
        log_warning("%s does not accept your token, which may have expired; going on without it", hub->endpoint);
    return GO_ON;
}

/* A signed URL may have expired on its way, so the hub is asked once for another. Only its host is no secret. */
static enum outcome explain_storage_refusal(struct attempt *attempt, const char *url, long status) {
    const char *host = strstr(url, "://") + 3;
    error_set(attempt->error,
              "cannot get %s: the hub's storage at %s answered with status %ld; check that any proxy or firewall "
              "allows that host",
              attempt->download->what, excerpt(path_of("%.*s", (int)strcspn(host, "/?"), host).text).text, status);
    bool again = !attempt->download->storage_refused;
    attempt->download->storage_refused = true;
    return again ? GO_ON : GIVE_UP;
}

/* To those who may not see it, the hub does not say whether a repository exists. */
static enum outcome explain_status(struct attempt *attempt, long status) {
    struct hub *hub = attempt->hub;
    const char *repository = hub->name->repository;
    struct terminal_excerpt code = excerpt(header(attempt->curl, "X-Error-Code"));
    struct terminal_excerpt words = excerpt(header(attempt->curl, "X-Error-Message"));
    bool about_repository = !strcmp(code.text, "RepoNotFound") || (!*hub->commit && (status == 401 || status == 404));
    if (status == 401 && attempt->sent_token && !storage_url_of(attempt)) return drop_token(hub);
    if ((status == 401 || status == 403) && attempt->download->size >= 0 && !*code.text && storage_url_of(attempt))
        return explain_storage_refusal(attempt, storage_url_of(attempt), status);
    attempt->wait = seconds_to_wait(attempt->curl, status);
    struct path later = attempt->wait > 0 ? path_of("in %.0f s", attempt->wait) : path_of("later");
    if (status == 429) {
        error_set(attempt->error, "the hub has had too many requests from you; try again %s, %s", later.text,
                  attempt->sent_token ? "or with fewer --jobs" : "or raise the limit with a token: " LOG_IN);
    } else if (!strcmp(code.text, "GatedRepo")) {
        http_explain_gate(hub, attempt->error);
    } else if (!strcmp(code.text, "RevisionNotFound")) {
        if (attempt->download->size < 0) hub->no_such_revision = true;
        error_set(attempt->error, "%s has no branch, tag or commit \"%s\"; check the revision", repository,
                  hub->name->revision);
    } else if (status == 401 && hub->token_refused) {
        explain_token(hub, attempt->error);
    } else if (about_repository) {
        error_set(attempt->error, "%s has no model %s, or it is private; check the name, %s", hub->endpoint, repository,
                  *hub->token ? "and that your token may read it" : "and for a private one " LOG_IN);
    } else {
        error_set(attempt->error, "cannot get %s: %s answered with status %ld%s%s; %s%s", attempt->download->what,
                  hub->endpoint, status, *words.text ? ", " : "", words.text,
                  status >= 500 ? "try again " : "check the name, your access to it, and any proxy or mirror",
                  status >= 500 ? later.text : "");
    }
    return (status >= 500 || status == 408 || status == 429) && attempt->wait <= MAX_RATE_LIMIT ? TRY_AGAIN : GIVE_UP;
}

static enum outcome explain_failure(struct attempt *attempt, CURLcode code) {
    const struct hub *hub = attempt->hub;
    struct terminal_excerpt cause = excerpt(*attempt->detail ? attempt->detail : curl_easy_strerror(code));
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

/* A signed URL expires, and some are signed for one range alone. The hub then gives a new one. */
static enum outcome forget_storage_url(struct download *download) {
    download->storage_url_is_useless = !download->storage_url_worked;
    free(download->storage_url);
    download->storage_url = NULL;
    return GO_ON;
}

static enum outcome perform(struct attempt *attempt) {
    struct download *download = attempt->download;
    int64_t before = download->received;
    configure(attempt);
    CURLcode code = curl_easy_perform(attempt->curl);
    long status = status_of(attempt->curl);
    if (status) attempt->hub->reached = true;
    if (attempt->refused) return GIVE_UP;
    if (gives_up(attempt)) return error_set(attempt->error, "interrupted"), GIVE_UP;
    bool fruitful = download->received > before;
    if (fruitful) download->storage_refused = false;
    if (download->storage_url && !fruitful && status != 429 && status != 503) return forget_storage_url(download);
    if (status >= 400) return explain_status(attempt, status);
    if (download->size < 0) {
        if (code) return explain_failure(attempt, code);
        download->next_page = find_next_page(attempt->curl);
        return DONE;
    }
    if (download->storage_url)
        download->storage_url_worked = true;
    else if (fruitful && !download->storage_url_is_useless && storage_url_of(attempt))
        download->storage_url = strdup(storage_url_of(attempt));
    if (download->received == download->end) return DONE;
    return !code && fruitful ? GO_ON : explain_failure(attempt, code); /* a server may send less than was asked for */
}

bool http_get(struct hub *hub, struct download *download, struct error *error) {
    if (!download->curl && !(download->curl = curl_easy_init())) return fail_memory(error);
    int retries = MIN(download->retries, hub->options->retries);
    for (int fruitless = 0;;) {
        if (download->size < 0) download->received = 0, download->end = INT64_MAX;
        int64_t before = download->received;
        struct attempt attempt = {hub, download, error, download->curl, .position = -1, .heard = clock_seconds()};
        enum outcome outcome = perform(&attempt);
        curl_easy_reset(download->curl); /* its options point into the attempt; its connections stay open */
        if (download->size >= 0 && download->received > before)
            fruitless = 0;
        else if (outcome != GO_ON)
            fruitless++;
        if (outcome == GO_ON) continue;
        if (outcome != TRY_AGAIN || fruitless > retries) return outcome == DONE;
        double pause = fmax(attempt.wait, fruitless ? fmin(ldexp(FIRST_PAUSE, fruitless - 1), MAX_PAUSE) : 0);
        log_warning("%s; trying again%s", error->message, pause >= 1 ? path_of(" in %.0f s", pause).text : "");
        if (!http_pause(hub, pause)) return fail(error, "interrupted");
    }
}

void http_close(struct download *download) {
    curl_easy_cleanup(download->curl);
    free(download->storage_url);
}
