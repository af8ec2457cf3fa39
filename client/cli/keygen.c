/* kmoe keygen: a pair of CURVE keys, for a daemon or a client. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <zmq.h>

#include "client/cli/command.h"
#include "proto/support/keys.h"

static bool write_key(const char *path, const char *kind, const struct key *key, mode_t mode, struct error *error) {
    int descriptor = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    if (descriptor < 0)
        return fail(error, "cannot create %s: %s%s", path, strerror(errno),
                    errno == EEXIST ? "; no key is ever replaced, so choose another name" : "");
    bool written = dprintf(descriptor, "%s %s\n", kind, key->text) > 0;
    if (close(descriptor) == 0 && written) return true;
    error_set(error, "cannot write %s: %s", path, strerror(errno));
    unlink(path);
    return false;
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
    .most_operands = 1,
    .run = run_keygen,
};
