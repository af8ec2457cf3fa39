/* The environment variables and the token file, read as huggingface_hub reads them. */
#include <strings.h>
#include <unistd.h>

#include "client/cli/hub/session.h"
#include "client/cli/input.h"
#include "client/cli/terminal.h"
#include "proto/support/log.h"

#define SPACE " \t\r\n"
#define STALL_SECONDS 30

/* A unit file or a Dockerfile leaves "~" and "$HOME" as they are. */
static struct path expanded(const char *value, const char *below) {
    static const char *const homes[] = {"~/", "$HOME/", "${HOME}/"};
    for (size_t i = 0; i < sizeof homes / sizeof *homes; i++)
        if (!strncmp(value, homes[i], strlen(homes[i])))
            return path_of("%s/%s%s", home_folder(), value + strlen(homes[i]), below);
    struct path here;
    if (*value != '/' && getcwd(here.text, sizeof here.text)) return path_of("%s/%s%s", here.text, value, below);
    return path_of("%s%s", value, below);
}

static struct path hugging_face_home(void) {
    if (variable("HF_HOME")) return expanded(variable("HF_HOME"), "");
    return expanded(variable("XDG_CACHE_HOME") ? variable("XDG_CACHE_HOME") : "~/.cache", "/huggingface");
}

static const char *either(const char *name, const char *older_name) {
    return variable(name) ? variable(name) : variable(older_name);
}

struct path hub_cache_folder(void) {
    const char *cache = either("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE");
    return cache ? expanded(cache, "") : path_of("%s/hub", hugging_face_home().text);
}

static bool is_true(const char *value) {
    return value &&
           (!strcmp(value, "1") || !strcasecmp(value, "on") || !strcasecmp(value, "yes") || !strcasecmp(value, "true"));
}

bool settings_offline(void) {
    return is_true(either("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"));
}

bool settings_without_symlinks(void) {
    return is_true(variable("HF_HUB_DISABLE_SYMLINKS"));
}

/* It goes into a header, and into no message. */
static bool set_token(struct hub *hub, const char *text, const char *source, struct error *error) {
    text += strspn(text, SPACE);
    size_t length = 0;
    while (text[length] > ' ' && text[length] <= '~') length++;
    if (length >= sizeof hub->token || text[length + strspn(text + length, SPACE)])
        return fail(error, "%s holds more than a token; it should be one word of ASCII, such as hf_AbC123", source);
    snprintf(hub->token, sizeof hub->token, "%.*s", (int)length, text);
    return true;
}

/* The value of hf_token in one section of an INI file that Python's configparser wrote; NULL if there is none. */
static const char *find_stored_token(char *text, const char *section) {
    bool inside = false;
    for (char *line; (line = strsep(&text, "\r\n"));) {
        line += strspn(line, SPACE);
        if (*line == '[') inside = !strncmp(line, section, strlen(section));
        if (!inside || strncasecmp(line, "hf_token", strlen("hf_token")) != 0) continue;
        line += strlen("hf_token");
        line += strspn(line, SPACE);
        if (*line == '=' || *line == ':') return line + 1;
    }
    return NULL;
}

/* No other token stands in for a profile's, since it may be another account's. */
static bool read_profile(struct hub *hub, const char *profile, const char *path, struct error *error) {
    struct input input = {0};
    bool ok = access(path, R_OK) || input_read(path, &input, error);
    const char *token = ok ? find_stored_token(input.bytes, path_of("[oauth-%s]", profile).text) : NULL;
    if (token)
        ok = set_token(hub, token, path, error);
    else if (ok)
        log_warning("HF_PROFILE is \"%s\", which %s lacks, so no token is sent; \"hf auth login\" adds a profile",
                    excerpt(profile).text, path);
    free(input.bytes);
    return ok;
}

static bool read_token(struct hub *hub, struct error *error) {
    if (is_true(variable("HF_HUB_DISABLE_IMPLICIT_TOKEN"))) return true;
    struct path path = variable("HF_TOKEN_PATH") ? expanded(variable("HF_TOKEN_PATH"), "")
                                                 : path_of("%s/token", hugging_face_home().text);
    const char *profile = variable("HF_PROFILE"), *given = either("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN");
    if (profile)
        return read_profile(hub, profile, path_of("%s/stored_tokens", path_folder(path.text).text).text, error);
    if (given) return set_token(hub, given, "HF_TOKEN", error);
    if (access(path.text, R_OK)) return true; /* in a shared HF_HOME, it may be another user's */
    struct input input;
    bool ok = input_read(path.text, &input, error) && set_token(hub, input.bytes, path.text, error);
    free(input.bytes);
    return ok;
}

static bool read_endpoint(struct hub *hub, struct error *error) {
    const char *given = variable("HF_ENDPOINT") ? variable("HF_ENDPOINT") : "https://huggingface.co";
    size_t length = strlen(given);
    while (length && strchr("/" SPACE, given[length - 1])) length--;
    snprintf(hub->endpoint, sizeof hub->endpoint, "%.*s", (int)length, given);
    if (length < sizeof hub->endpoint &&
        (!strncmp(hub->endpoint, "https://", 8) || !strncmp(hub->endpoint, "http://", 7)))
        return true;
    return fail(error, "HF_ENDPOINT is \"%s\"; write it as https://HOST", excerpt(given).text);
}

bool hub_settings_read(struct hub *hub, struct error *error) {
    const char *patience = variable("HF_HUB_DOWNLOAD_TIMEOUT");
    char *end = NULL;
    hub->stall_seconds = patience ? strtod(patience, &end) : STALL_SECONDS;
    if (!(hub->stall_seconds > 0) || (end && end[strspn(end, SPACE)]))
        return fail(error, "HF_HUB_DOWNLOAD_TIMEOUT is \"%s\"; write a number of seconds", excerpt(patience).text);
    return read_endpoint(hub, error) && read_token(hub, error);
}
