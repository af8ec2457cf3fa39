/* kmoe keygen: a pair of CURVE keys, for a daemon or a client. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <zmq.h>

#include "client/cli/command.h"
#include "client/cli/writing.h"
#include "proto/support/keys.h"

static bool write_key(const char *path, const char *kind, const struct key *key, mode_t mode, struct error *error) {
    return write_new_file(path, mode, path_of("%s %s", kind, key->text).text) ||
           fail(error, "cannot create %s: %s%s", path, strerror(errno),
                errno == EEXIST ? "; no key is ever replaced, so choose another name" : "");
}

static int run_keygen(const struct invocation *call) {
    if (call->operand_count != 1) return usage_error(call, "keygen needs the name of a file for the secret key");
    const char *path = call->operands[0];
    struct key public, secret;
    char *public_path;
    if (zmq_curve_keypair(public.text, secret.text))
        return !fail(call->error, "cannot make keys: %s", zmq_strerror(errno));
    if (asprintf(&public_path, "%s.pub", path) < 0) return !fail_memory(call->error);
    bool ok = write_key(path, "secret", &secret, 0600, call->error);
    if (ok && !(ok = write_key(public_path, "public", &public, 0644, call->error))) unlink(path);
    if (ok) printf("public %s\n", public.text);
    free(public_path);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}

const struct command keygen_command = {
    .name = "keygen",
    .synopsis = "FILE",
    .summary = "Write a secret key to FILE and its public key to FILE.pub, for TCP",
    .options = (const struct option_spec[]){{0}},
    .max_operands = 1,
    .run = run_keygen,
};
