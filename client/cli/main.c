/* kmoe: reads the command line, runs one subcommand and prints its error. */
#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "client/cli/command.h"
#include "client/lib/connection.h"
#include "proto/support/log.h"

#define RESTART_WAIT_SECONDS 120.0

static const struct command *const commands[] = {
    &run_command,    &chat_command,     &serve_command,      &launch_command,   &pull_command,
    &stop_command,   &cache_command,    &doctor_command,     &generate_command, &status_command,
    &wait_command,   &tokenize_command, &detokenize_command, &template_command, &perplexity_command,
    &logits_command, &top_command,      &bench_command,      &keygen_command,   NULL,
};

#define GLOBAL(member) offsetof(struct global_options, member)
static const struct option_spec global_table[] = {
    {"connect", OPTION_TEXT, GLOBAL(connect), "ENDPOINT",
     .help = "The daemon's --listen (default: $KMOE_CONNECT, or else your own daemon, or else the system's)"},
    {"key", OPTION_PATH, GLOBAL(key), "FILE",
     .help = "Your secret key, for a daemon on TCP with keys (default: $KMOE_KEY)"},
    {"daemon-key", OPTION_PATH, GLOBAL(daemon_key), "FILE",
     .help = "That daemon's public key (default: $KMOE_DAEMON_KEY)"},
    {"salt", OPTION_TEXT, GLOBAL(salt), "TEXT",
     .help = "Share the prefix cache only with requests that have this salt (default: $KMOE_SALT)"},
    {"deadline", OPTION_REAL, GLOBAL(deadline), "SECONDS", .help = "Have the daemon end a request that takes longer",
     .min = 0.001, .max = 1e9},
    {"silence-limit", OPTION_REAL, GLOBAL(silence_limit), "SECONDS",
     .help = "Give up on a daemon that is silent this long", .fallback = "60", .min = 0.1, .max = 1e9},
    {"restart-wait", OPTION_REAL, GLOBAL(restart_wait), "SECONDS",
     .help = "If the daemon crashes or restarts, wait this long for it and go on with the reply (default: 120 for run, "
             "chat and serve, and otherwise 0)",
     .max = 1e9},
    {"help", OPTION_FLAG, GLOBAL(help), .help = "Show this, or after a command, its options", .letter = 'h',
     .command_line_only = true},
    {"version", OPTION_FLAG, GLOBAL(version), .help = "Show the version", .command_line_only = true},
    {0},
};

enum { GLOBAL_ROWS = sizeof global_table / sizeof *global_table };

/* A command's options follow the global ones in one allocation, so that one table reads both after its name. */
struct all_options {
    struct global_options global;
    max_align_t command[];
};

static struct kmoe *signalled_client;
static atomic_int caught_signal;

static void on_signal(int number) {
    caught_signal = number;
    kmoe_interrupt(signalled_client);
}

void cancel_on_signals(struct kmoe *client) {
    static const int signals[] = {SIGINT, SIGTERM};
    signalled_client = client;
    for (size_t i = 0; i < sizeof signals / sizeof *signals; i++) {
        struct sigaction before;
        sigaction(signals[i], NULL, &before);
        /* A shell has its background jobs ignore Ctrl-C. A second signal ends the program at once. */
        if (before.sa_handler != SIG_IGN)
            sigaction(signals[i], &(struct sigaction){.sa_handler = on_signal, .sa_flags = SA_RESETHAND}, NULL);
    }
}

bool was_signalled(void) {
    return caught_signal != 0;
}

int exit_status(const struct invocation *call, enum kmoe_result result) {
    /* A callback that cancels has said why. */
    if (result == KMOE_CANCELLED && *call->error->message) return EXIT_FAILURE;
    if (result)
        error_set(call->error, "%s%s", kmoe_message(call->client),
                  result == KMOE_NOT_READY && !strstr(kmoe_message(call->client), "kmoe wait")
                      ? "; \"kmoe wait\" returns when it is ready"
                      : "");
    return result ? EXIT_FAILURE : EXIT_SUCCESS;
}

bool flush_output(struct error *error) {
    if (!fflush(stdout) && !ferror(stdout)) return true;
    return fail(error, "cannot write to standard output: %s", strerror(errno));
}

static void print_help(const struct command *command, FILE *stream) {
    if (command) {
        fprintf(stream, "Usage: kmoe %s %s\n%s.\n\n", command->name, command->synopsis, command->summary);
        options_print_help(command->options, stream);
    } else {
        fputs("Usage: kmoe [--connect ENDPOINT] COMMAND [OPTION]...\nTalk to kmoed, the daemon that holds a model.\n\n",
              stream);
        for (const struct command *const *each = commands; *each; each++)
            fprintf(stream, "  %-12s%s\n", (*each)->name, (*each)->summary);
        fputc('\n', stream);
    }
    options_print_help(global_table, stream);
}

static size_t count_options(const struct command *command) {
    size_t count = 0;
    while (command->options[count].name) count++;
    return count;
}

/* NULL if memory is short. */
static struct option_spec *join_tables(const struct command *command) {
    size_t own = count_options(command);
    struct option_spec *table = malloc(own * sizeof *table + sizeof global_table);
    if (!table) return NULL;
    for (size_t i = 0; i < own; i++) {
        table[i] = command->options[i];
        table[i].offset += offsetof(struct all_options, command);
    }
    memcpy(table + own, global_table, sizeof global_table);
    return table;
}

static const char *given_or_inherited(const char *given, const char *variable) {
    const char *inherited = getenv(variable);
    return given ? given : inherited && *inherited ? inherited : NULL;
}

double restart_wait_of(const struct command *command, const struct global_options *global) {
    return global->restart_wait >= 0 ? global->restart_wait : command->waits_for_restarts ? RESTART_WAIT_SECONDS : 0;
}

static void warn_of_outage(double seconds) {
    log_warning("the daemon has gone; waiting up to %g s for it to come back", seconds);
}

static int configure(const struct command *command, const struct global_options *global,
                     const struct invocation *call) {
    const char *key = given_or_inherited(global->key, "KMOE_KEY"),
               *salt = given_or_inherited(global->salt, "KMOE_SALT");
    const char *daemon_key = given_or_inherited(global->daemon_key, "KMOE_DAEMON_KEY");
    if (!key != !daemon_key) return usage_error(call, "--key and --daemon-key go together; give both");
    kmoe_set_silence_limit(call->client, global->silence_limit);
    kmoe_set_timeout(call->client, global->deadline);
    kmoe_set_restart_wait(call->client, restart_wait_of(command, global));
    call->client->restart.on_outage = warn_of_outage;
    if (salt && kmoe_set_salt(call->client, salt, strlen(salt)))
        return usage_error(call, "%s", kmoe_message(call->client));
    return key ? exit_status(call, kmoe_set_keys(call->client, key, daemon_key)) : EXIT_SUCCESS;
}

static int connect_and_run(const struct command *command, const struct global_options *global,
                           struct invocation *call) {
    if (call->operand_count > command->max_operands)
        return usage_error(
            call, "unexpected argument \"%s\"%s; usage: kmoe %s %s", call->operands[command->max_operands],
            command->max_operands ? " (put quotes around a text with spaces)" : "", command->name, command->synopsis);
    call->client = kmoe_open(given_or_inherited(global->connect, "KMOE_CONNECT"));
    if (!call->client) {
        error_set(call->error, "cannot start ZeroMQ: %s", strerror(errno));
        return EXIT_FAILURE;
    }
    int status =
        command == &keygen_command ? EXIT_SUCCESS : configure(command, global, call); /* its keys may be yet to make */
    if (!status) status = command->run(call);
    if (signalled_client) {
        signal(SIGINT, SIG_DFL);
        signal(SIGTERM, SIG_DFL);
    }
    kmoe_close(call->client);
    return status;
}

/* `given` has a member for each of the table's rows. A command that has --config takes the global options from there
 * too. */
static bool read_options(const struct option_spec *table, struct all_options *options, bool *given,
                         struct invocation *call) {
    if (!options_parse(table, options, given, &call->operand_count, call->operands, false, call->error)) return false;
    const struct option_spec *config = option_find(table, "config", strlen("config"));
    const char *path = config ? *(char **)((char *)options + config->offset) : NULL;
    return !path || options->global.help || options_read_file(table, options, given, path, call->error);
}

/* Takes over what `global` owns. `global_given` says which of those were on the command line. */
static int invoke(const struct command *command, struct global_options *global, const bool *global_given,
                  struct invocation *call) {
    size_t own = count_options(command);
    bool *given = calloc(own + GLOBAL_ROWS, sizeof *given);
    struct option_spec *table = join_tables(command);
    struct all_options *options = calloc(1, sizeof *options + command->options_size);
    int status = EXIT_USAGE;
    if (table && options && given) {
        memcpy(given + own, global_given, GLOBAL_ROWS * sizeof *given);
        options->global = *global;
        *global = (struct global_options){0};
        call->global = &options->global;
        call->options = options->command;
        if (options_set_defaults(command->options, options->command, call->error) &&
            read_options(table, options, given, call))
            status = EXIT_SUCCESS;
        if (!status && options->global.help)
            print_help(command, stdout);
        else if (!status && options->global.version)
            puts("kmoe " KMOE_VERSION);
        else if (!status)
            status = connect_and_run(command, &options->global, call);
        options_free(table, options);
    } else {
        error_set(call->error, "out of memory");
        status = EXIT_FAILURE;
    }
    free(options);
    free(table);
    free(given);
    return status;
}

static int run(struct global_options *global, struct invocation *call) {
    bool given[GLOBAL_ROWS] = {0};
    if (!options_set_defaults(global_table, global, call->error) ||
        !options_parse(global_table, global, given, &call->operand_count, call->operands, true, call->error))
        return EXIT_USAGE;
    if (call->operand_count && !strcmp(call->operands[0], "help")) {
        global->help = true;
        call->operands++;
        call->operand_count--;
    }
    if (call->operand_count) {
        const char *name = *call->operands++;
        call->operand_count--;
        for (const struct command *const *each = commands; *each; each++)
            if (!strcmp((*each)->name, name)) return invoke(*each, global, given, call);
        return usage_error(call, "unknown command \"%s\"; kmoe --help lists them", name);
    }
    if (global->version) {
        puts("kmoe " KMOE_VERSION);
        return EXIT_SUCCESS;
    }
    print_help(NULL, global->help ? stdout : stderr);
    return global->help ? EXIT_SUCCESS : usage_error(call, "no command was given");
}

int main(int argc, char **argv) {
    struct error error = {""};
    struct global_options global = {.restart_wait = -1};
    struct invocation call = {.operand_count = argc - 1, .operands = argv + 1, .error = &error};
    signal(SIGXFSZ, SIG_IGN); /* a write past "ulimit -f" then fails as one on a full disk does */
    int status = run(&global, &call);
    options_free(global_table, &global);
    /* Dying of the signal tells a shell to stop its script too. */
    if (caught_signal) {
        fflush(stdout);
        raise(caught_signal);
    }
    if (!status && !flush_output(&error)) status = EXIT_FAILURE;
    if (status) log_error("%s", error.message);
    return status;
}
