/* kmoe serve: the gateway's options, and its life from start to signal. */
#include <limits.h>
#include <signal.h>
#include <sys/param.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

#include "client/cli/command.h"
#include "client/cli/input.h"
#include "client/cli/request_options.h"
#include "client/gateway/counters.h"
#include "client/gateway/listener.h"
#include "client/gateway/server.h"
#include "proto/support/log.h"
#include "proto/support/size.h"

#define MIN_MEMORY_BYTES (8 * MIB)
#define DEFAULT_MEMORY_BYTES (512 * MIB)
enum { DEFAULT_MEMORY_BODIES = 16, IDLE_CHECK_NANOSECONDS = 20 * 1000 * 1000 };

struct serve_options {
    struct request_options defaults;
    char *host, *key_file, *chat_template, *config;
    int port;
    struct option_list hosts, origins;
    int64_t max_body_bytes;
    struct server_settings server;
};

#define MEMBER(member) offsetof(struct serve_options, member)
static const struct option_spec serve_table[] = {
    {"host", OPTION_TEXT, MEMBER(host), "ADDRESS", .fallback = "127.0.0.1",
     .help = "Where to listen. Beyond loopback, as with 0.0.0.0 or ::, it needs an API key"},
    {"port", OPTION_INT, MEMBER(port), "N", .help = "The TCP port; 0 picks a free one", .fallback = "8080",
     .max = 65535},
    {"api-key-file", OPTION_PATH, MEMBER(key_file), "FILE",
     .help = "Keys that clients may use, one a line. $KMOE_API_KEY adds another"},
    {"allow-host", OPTION_LIST, MEMBER(hosts), "NAME",
     .help = "A name that clients may call the gateway by, or * for any; may be repeated"},
    {"allow-origin", OPTION_LIST, MEMBER(origins), "URL",
     .help = "A web site whose pages may call the gateway, or * for any; may be repeated"},
    {"chat-template", OPTION_PATH, MEMBER(chat_template), "FILE", .help = "A Jinja template in place of the model's"},
    REQUEST_OPTIONS,
    {"max-body", OPTION_SIZE, MEMBER(max_body_bytes), "SIZE", .help = "The largest request", .fallback = "32M"},
    {"max-memory", OPTION_SIZE, MEMBER(server.max_memory_bytes), "SIZE",
     .help = "Maximum memory that all requests hold together (default: 16 times --max-body, and at least 512M)"},
    {"max-connections", OPTION_INT, MEMBER(server.max_connections), "N",
     .help = "Maximum connections with a request for the model at once", .fallback = "256", .min = 1, .max = 4096},
    {"idle-timeout", OPTION_INT, MEMBER(server.idle_seconds), "SECONDS",
     .help = "Close a connection whose client neither sends nor reads for this long, and refuse a request that has "
             "waited this long for room",
     .fallback = "120", .min = 1, .max = 86400},
    {"quiet", OPTION_FLAG, MEMBER(server.quiet), .help = "Log only the requests that fail"},
    {"config", OPTION_PATH, MEMBER(config), "FILE", .command_line_only = true,
     .help = "Read options from a file of NAME = VALUE lines. The command line wins"},
    {0},
};

static bool read_keys(const struct serve_options *options, struct guard *guard, struct error *error) {
    const char *inherited = getenv("KMOE_API_KEY");
    if (inherited && *inherited && !guard_add_key(guard, span_of(inherited), error)) {
        error_prefix(error, "$KMOE_API_KEY");
        return false;
    }
    if (!options->key_file) return true;
    struct input file;
    bool read = input_read(options->key_file, &file, error);
    bool ok = read && guard_add_keys(guard, (struct span){file.bytes, file.length}, error);
    if (read && !ok) error_prefix(error, "cannot use the API keys in %s", options->key_file);
    free(file.bytes);
    return ok;
}

static bool configure(const struct serve_options *options, struct gateway *gateway, struct address *address,
                      struct error *error) {
    if (options->max_body_bytes < KIB || options->max_body_bytes > GIB)
        return fail(error, "--max-body is %s; give a size from 1K to 1G", size_format(options->max_body_bytes).text);
    if (options->server.max_memory_bytes && options->server.max_memory_bytes < MIN_MEMORY_BYTES)
        return fail(error, "--max-memory is %s; give at least 8M", size_format(options->server.max_memory_bytes).text);
    if (!guard_check_lists(&gateway->guard, error) || !read_keys(options, &gateway->guard, error) ||
        !address_resolve(options->host, options->port, address, error))
        return false;
    if (!address_is_loopback(address) && !gateway->guard.keys.count)
        return fail(error,
                    "other machines could reach %s, so it needs an API key; set $KMOE_API_KEY, or give --api-key-file",
                    options->host);
    gateway->chat = chat_open(options->chat_template, error);
    return gateway->chat;
}

/* SIGUSR1, which "systemctl reload" sends, cuts no reply off: the gateway serves on until it is idle. */
static void await_ending(const sigset_t *endings, const struct counters *counters) {
    int number;
    sigwait(endings, &number);
    if (number == SIGUSR1) log_info("stopping once no request is in flight");
    while (number != SIGINT && number != SIGTERM && counters->in_flight)
        number = sigtimedwait(endings, NULL, &(struct timespec){.tv_nsec = IDLE_CHECK_NANOSECONDS});
}

static bool serve(const struct serve_options *options, const struct gateway *gateway, struct address *address,
                  struct error *error) {
    sigset_t endings;
    sigemptyset(&endings);
    sigaddset(&endings, SIGINT);
    sigaddset(&endings, SIGTERM);
    sigaddset(&endings, SIGUSR1);
    pthread_sigmask(SIG_BLOCK, &endings, NULL);
    signal(SIGPIPE, SIG_IGN);
    struct server_settings settings = options->server;
    if (!settings.max_memory_bytes)
        settings.max_memory_bytes = MAX(DEFAULT_MEMORY_BYTES, DEFAULT_MEMORY_BODIES * options->max_body_bytes);
    int listener = address_listen(address, error);
    struct http_server *server = listener < 0 ? NULL : http_server_start(gateway, &settings, listener, error);
    if (!server) return false;
    struct address_text url = address_url(address);
    log_info("listening on %s (the web page; OpenAI's clients add /v1)%s", url.text,
             gateway->guard.keys.count ? ", with an API key" : "");
    sd_notifyf(0, "READY=1\nSTATUS=Listening on %s", url.text);

    await_ending(&endings, gateway->counters);
    sd_notify(0, "STOPPING=1");
    http_server_stop(server);
    log_info("stopped");
    return true;
}

static int run_serve(const struct invocation *call) {
    static struct counters counters;
    const struct serve_options *options = call->options;
    char machine[HOST_NAME_MAX + 1] = "";
    gethostname(machine, sizeof machine - 1);
    struct gateway gateway = {
        .guard = {.hosts = options->hosts, .origins = options->origins, .max_body_bytes = options->max_body_bytes},
        .client = call->client,
        .counters = &counters,
        .max_requests = options->server.max_connections,
    };
    struct address address;
    log_detect_journal();
    int status = EXIT_USAGE;
    struct json_object *defaults = json_object_new_object();
    if (request_options_read(&options->defaults, defaults, call->error) &&
        configure(options, &gateway, &address, call->error)) {
        gateway.defaults = json_written(defaults);
        gateway.max_tokens = (uint32_t)json_object_get_int(json_member(defaults, "max_tokens"));
        gateway.guard.own_names[0] = options->host;
        gateway.guard.own_names[1] = address_is_loopback(&address) ? NULL : machine;
        status = serve(options, &gateway, &address, call->error) ? EXIT_SUCCESS : EXIT_FAILURE;
        chat_close(gateway.chat);
    }
    json_object_put(defaults);
    guard_free(&gateway.guard);
    return status;
}

const struct command serve_command = {
    .name = "serve",
    .synopsis = "[--host ADDRESS] [--port N]",
    .summary = "Serve OpenAI's and Anthropic's APIs, and a web page, over HTTP",
    .options = serve_table,
    .options_size = sizeof(struct serve_options),
    .waits_for_restarts = true,
    .run = run_serve,
};
