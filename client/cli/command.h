/* What the subcommands of kmoe share. */
#pragma once

#include "client/lib/kmoe.h"
#include "proto/support/option.h"

enum { EXIT_USAGE = 2 };

/* The options of every command. The texts are NULL unless they were given. */
struct global_options {
    char *connect, *key, *daemon_key, *salt;
    double silence_limit, deadline;
    double restart_wait; /* negative unless it was given */
    bool help, version;
};

struct invocation {
    struct kmoe *client;
    const struct global_options *global;
    const void *options; /* the command's own struct */
    int operand_count;
    char **operands;
    struct error *error;
};

struct command {
    const char *name, *synopsis, *summary;
    const struct option_spec *options;
    size_t options_size;
    int max_operands;
    bool waits_for_restarts; /* by default */
    /* Returns the exit status, and sets the error if that is not 0. */
    int (*run)(const struct invocation *call);
};

extern const struct command run_command, chat_command, serve_command, pull_command, stop_command, doctor_command;
extern const struct command wait_command, status_command, generate_command, logits_command;
extern const struct command tokenize_command, detokenize_command, perplexity_command, template_command;
extern const struct command top_command, bench_command, keygen_command, launch_command, cache_command;

#define usage_error(call, ...) (error_set((call)->error, __VA_ARGS__), EXIT_USAGE)

/* The exit status for a result of the library, whose message becomes the error. */
int exit_status(const struct invocation *call, enum kmoe_result result);

/* --restart-wait, or the command's default. */
double restart_wait_of(const struct command *command, const struct global_options *global);

/* From now on Ctrl-C and SIGTERM cancel the request, and end the program once the command has returned. */
void cancel_on_signals(struct kmoe *client);
/* Whether one of those has come. Any thread may ask. */
bool was_signalled(void);

/* Flushes standard output. */
bool flush_output(struct error *error);
