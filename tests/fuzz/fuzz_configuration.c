/* A model's config.json or index of shards, or the daemon's own configuration file. */
#include <glob.h>

#include "daemon/options.h"
#include "tests/fuzz/trials.h"

#define GGUF_MODEL "tests/fixtures/models/deepseek-v3-q4_k_m/model.gguf"

enum { DAEMON_FILE, SHARD_INDEX, FIRST_FAMILY };

static void try_daemon_file(const uint8_t *text, size_t size, bool gguf) {
    char *arguments[] = {"--config", (char *)put_file("kmoed.conf", text, size, 0)};
    struct daemon_options options;
    struct error error;
    if (daemon_options_read(&options, 2, arguments, &error) && options.rope_scaling)
        try_model(gguf ? GGUF_MODEL : FAMILIES "mixtral", options.rope_scaling);
    daemon_options_free(&options);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static glob_t families;
    if (!families.gl_pathc) require(glob(FAMILIES "[a-z]*/", 0, NULL, &families) == 0);
    if (!size--) return 0;
    const char *folder = clear_folder();
    size_t choice = *data++ % (FIRST_FAMILY + families.gl_pathc);
    if (choice == DAEMON_FILE) {
        try_daemon_file(data, size, size % 2);
        return 0;
    }
    if (choice == SHARD_INDEX) {
        link_file(FAMILIES "mixtral", "config.json");
        put_file("model.safetensors.index.json", data, size, 0);
    } else {
        link_file(families.gl_pathv[choice - FIRST_FAMILY], "model.safetensors");
        put_file("config.json", data, size, 0);
    }
    try_model(folder, NULL);
    return 0;
}
