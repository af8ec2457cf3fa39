/* The gateway that a coding agent is pointed at: finding or starting it, and its model's limits. */
#include "client/cli/launch/gateway.h"

#include <ctype.h>
#include <curl/curl.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <sys/file.h>
#include <sys/param.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/wait.h>
#include <unistd.h>

#include "client/cli/local/launch.h"
#include "client/cli/terminal.h"
#include "client/lib/connection.h"
#include "client/text/json/build.h"
#include "proto/support/log.h"

enum { MAX_ANSWER_BYTES = 1 << 20, PROBE_SECONDS = 2, ANSWER_SECONDS = 60, POLL_MICROSECONDS = 10000 };
#define NO_KEY "none" /* agents refuse to run without one */

static size_t on_bytes(char *bytes, size_t size, size_t count, void *context) {
    struct array *body = context;
    return body->count < MAX_ANSWER_BYTES && array_append(body, bytes, count, size, &(struct error){""}) ? count : 0;
}

/* Past any proxy, as the agent's requests will go. NULL on failure. */
static struct json_object *get_json(const struct agent_gateway *gateway, const char *route, long seconds,
                                    struct error *error) {
    struct array body = {0};
    struct json_object *answer = NULL;
    long status = 0;
    CURL *curl = curl_easy_init();
    curl_easy_setopt(curl, CURLOPT_URL, path_of("%s%s", gateway->url, route).text);
    curl_easy_setopt(curl, CURLOPT_PROXY, "");
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, gateway->key);
    curl_easy_setopt(curl, CURLOPT_TIMEOUT, seconds);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_bytes);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, &body);
    CURLcode result = curl_easy_perform(curl);
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
    curl_easy_cleanup(curl);
    if (!result && !json_read(span_of_array(&body), &answer, NULL)) answer = NULL;
    array_free(&body);
    if (status == 200 && answer) return answer;
    const char *message = json_text(json_member(json_member(answer, "error"), "message")).bytes;
    if (result)
        error_set(error, "cannot reach a gateway at %s: %s; start one there with \"kmoe serve\"", gateway->url,
                  curl_easy_strerror(result));
    else if (status == 401)
        error_set(error, "the gateway at %s needs one of its API keys; set $KMOE_API_KEY", gateway->url);
    else
        error_set(error, "%s%s answered with status %ld: %s", gateway->url, route, status,
                  *message ? excerpt(message).text
                           : "it is not a gateway; give the address that \"kmoe serve\" prints");
    json_object_put(answer);
    return NULL;
}

static bool read_model(struct agent_gateway *gateway, struct error *error) {
    struct json_object *answer = get_json(gateway, "/v1/models", ANSWER_SECONDS, error);
    if (!answer) return false;
    struct json_object *list = json_member(answer, "data");
    struct json_object *model = json_count(list) ? json_object_array_get_idx(list, 0) : NULL;
    const char *name = json_text(json_member(model, "id")).bytes;
    snprintf(gateway->model, sizeof gateway->model, "%s", *name ? name : "kmoe");
    for (char *at = gateway->model; *at; at++)
        if (!isascii(*at) || (!isalnum(*at) && !strchr("._", *at))) *at = at == gateway->model ? '_' : '-';
    gateway->context_tokens = json_object_get_int(json_member(model, "context_length"));
    /* Agents keep this much of the context free, so a larger share would have them compact at every step. */
    int output = json_object_get_int(json_member(model, "max_output_tokens")), share = gateway->context_tokens / 4;
    gateway->output_tokens = output > 0 ? MIN(output, share) : share;
    json_object_put(answer);
    return gateway->context_tokens > 0 ||
           fail(error, "%s/v1/models gives no context_length; wait until its daemon has loaded a model's weights",
                gateway->url);
}

static bool take_key(const char *key, struct agent_gateway *gateway, struct error *error) {
    int end = 0;
    return (sscanf(key, " %1023[!-~] %n", gateway->key, &end) == 1 && !key[end]) ||
           fail(error, "$KMOE_API_KEY must be one word of at most 1,023 ASCII letters, digits and punctuation");
}

bool agent_gateway_named(const char *url, struct agent_gateway *gateway, struct error *error) {
    CURLU *parts = curl_url();
    char *whole = NULL, *host = NULL;
    bool ok = !strpbrk(url, "@?#") && !curl_url_set(parts, CURLUPART_URL, url, CURLU_GUESS_SCHEME) &&
              !curl_url_get(parts, CURLUPART_URL, &whole, 0) && !curl_url_get(parts, CURLUPART_HOST, &host, 0) &&
              !strncmp(whole, "http", strlen("http")) && strlen(whole) < sizeof gateway->url;
    if (ok) {
        int length = (int)strlen(whole), brackets = *host == '[';
        if (whole[length - 1] == '/') length--;
        if (!strncmp(whole + length - strlen("/v1"), "/v1", strlen("/v1"))) length -= (int)strlen("/v1");
        snprintf(gateway->url, sizeof gateway->url, "%.*s", length, whole);
        snprintf(gateway->host, sizeof gateway->host, "%.*s", (int)strlen(host) - 2 * brackets, host + brackets);
    }
    curl_free(whole);
    curl_free(host);
    curl_url_cleanup(parts);
    if (!ok) return fail(error, "--gateway takes an address such as http://HOST:8080, with no password or query");
    const char *key = variable("KMOE_API_KEY");
    return take_key(key ? key : NO_KEY, gateway, error) && read_model(gateway, error);
}

/* No key goes to a port that the user has not named, since any program may be listening there. */
static bool serves_daemon(const Kmoe__Status *daemon, int port, struct agent_gateway *gateway) {
    snprintf(gateway->url, sizeof gateway->url, "http://%s:%d", gateway->host, port);
    strcpy(gateway->key, NO_KEY);
    struct json_object *status = get_json(gateway, "/status", PROBE_SECONDS, &(struct error){""});
    bool same = status && daemon->model && json_object_get_int64(json_member(status, "pid")) == daemon->pid &&
                json_says(json_member(json_member(status, "model"), "path"), daemon->model->path);
    json_object_put(status);
    return same;
}

/* A key shuts out the machine's other users. It is the same at each launch, since a key reuses only its own cached
 * prefixes. */
static bool load_private_key(struct agent_gateway *gateway, struct error *error) {
    struct path path;
    if (!state_file("launch.key", &path, error)) return false;
    char key[33] = "";
    uint64_t bits[2];
    int file = open(path.text, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (file >= 0) flock(file, LOCK_EX);
    bool ok = file >= 0 && read(file, key, sizeof key - 1) >= 0;
    if (ok && strspn(key, "0123456789abcdef") < sizeof key - 1)
        ok = getrandom(bits, sizeof bits, 0) == sizeof bits &&
             snprintf(key, sizeof key, "%016" PRIx64 "%016" PRIx64, bits[0], bits[1]) &&
             pwrite(file, key, sizeof key - 1, 0) == sizeof key - 1;
    if (!ok)
        error_set(error, "cannot write %s: %s; set XDG_STATE_HOME to a folder of yours", path.text, strerror(errno));
    if (file >= 0) close(file);
    return ok && take_key(key, gateway, error);
}

/* The gateway has a session of its own, so that Ctrl-C at the agent's terminal does not reach it. Its settings go
 * through the environment, which other users cannot read. */
static pid_t spawn_gateway(const struct global_options *global, const char *key, int log) {
    struct path program = path_of("%s/kmoe", program_folder().text);
    struct path silence = path_of("--silence-limit=%g", global->silence_limit);
    struct path wait = path_of("--restart-wait=%g", restart_wait_of(&serve_command, global));
    struct path deadline = path_of("--deadline=%g", global->deadline);
    const char *variables[][2] = {{"KMOE_CONNECT", global->connect},
                                  {"KMOE_KEY", global->key},
                                  {"KMOE_DAEMON_KEY", global->daemon_key},
                                  {"KMOE_SALT", global->salt},
                                  {"KMOE_API_KEY", key}};
    pid_t parent = getpid(), child = fork();
    if (child) return child;
    for (size_t i = 0; i < sizeof variables / sizeof *variables; i++)
        if (variables[i][1]) setenv(variables[i][0], variables[i][1], true);
    unsetenv("NOTIFY_SOCKET");
    setsid();
    dup2(log, STDOUT_FILENO);
    dup2(log, STDERR_FILENO);
    dup2(open("/dev/null", O_RDONLY), STDIN_FILENO);
    closefrom(STDERR_FILENO + 1);
    if (!prctl(PR_SET_PDEATHSIG, SIGTERM) && getppid() == parent)
        execl(program.text, "kmoe", "serve", "--port=0", silence.text, wait.text,
              global->deadline ? deadline.text : NULL, NULL);
    _exit(EXIT_FAILURE);
}

/* The gateway logs its address once it listens. */
static bool read_address(const char *log_path, struct agent_gateway *gateway) {
    FILE *log = fopen(log_path, "re");
    bool found = false;
    for (char line[1024]; log && !found && fgets(line, sizeof line, log);) {
        const char *mark = strstr(line, "listening on ");
        found = mark && strchr(mark, '\n') && sscanf(mark, "listening on %1023s", gateway->url) == 1;
    }
    if (log) fclose(log);
    return found;
}

static bool start_private(const struct global_options *global, struct agent_gateway *gateway, struct error *error) {
    struct path log_path;
    int log = load_private_key(gateway, error) ? state_open_unused("gateway", ".log", &log_path, error) : -1;
    if (log < 0) return false;
    pid_t child = spawn_gateway(global, gateway->key, log);
    if (child < 0) error_set(error, "cannot start a gateway: %s", strerror(errno));
    close(log);
    if (child < 0) return false;
    for (; !read_address(log_path.text, gateway); usleep(POLL_MICROSECONDS))
        if (waitpid(child, NULL, WNOHANG))
            return fail(error, "the gateway ended before it listened; see %s", log_path.text);
    log_info("started a gateway for this session; its log is %s", log_path.text);
    return true;
}

bool needs_private_gateway(const struct invocation *call) {
    return call->client->settings.salt_size || call->global->deadline;
}

bool agent_gateway_local(const struct invocation *call, int port, struct agent_gateway *gateway) {
    if (!await_daemon(call->client, call->error)) return false;
    strcpy(gateway->host, "127.0.0.1");
    bool may_share = port && !needs_private_gateway(call);
    return ((may_share && serves_daemon(call->client->status_reply->status, port, gateway)) ||
            start_private(call->global, gateway, call->error)) &&
           read_model(gateway, call->error);
}
