/* Showing other people's text, and progress, on what may be a terminal. */
#include "client/cli/terminal.h"

#include <math.h>
#include <sys/ioctl.h>
#include <sys/param.h>
#include <unistd.h>

#include "client/cli/places.h"
#include "proto/support/clock.h"
#include "proto/support/log.h"
#include "proto/support/size.h"

#define REDRAW_SECONDS 0.2
#define LINE_SECONDS 10.0
#define FADE_SECONDS 10.0
enum { WIDEST_BAR = 30, NARROWEST_BAR = 8, FIGURES_COLUMNS = 56 };

bool terminal_is(FILE *stream) {
    const char *kind = variable("TERM");
    return isatty(fileno(stream)) && !(kind && !strcmp(kind, "dumb"));
}

bool terminal_has_colour(FILE *stream) {
    return terminal_is(stream) && !variable("NO_COLOR");
}

void terminal_write(struct span text, FILE *stream) {
    const uint8_t *bytes = (const uint8_t *)text.bytes;
    size_t plain = 0;
    for (size_t i = 0; i < text.length; i++) {
        bool c0 = (bytes[i] < ' ' && bytes[i] != '\n' && bytes[i] != '\t') || bytes[i] == 0x7f;
        bool c1 = bytes[i] == 0xc2 && i + 1 < text.length && bytes[i + 1] < 0xa0;
        if (!c0 && !c1) continue;
        fwrite(bytes + plain, 1, i - plain, stream);
        if (c1)
            fputs("\ufffd", stream);
        else if (bytes[i] != '\r') /* Unicode's Control Pictures, from U+2400 */
            fprintf(stream, "\xe2\x90%c", 0x80 + MIN(bytes[i], 0x21));
        i += c1;
        plain = i + 1;
    }
    fwrite(bytes + plain, 1, text.length - plain, stream);
}

struct terminal_excerpt excerpt(const char *text) {
    struct terminal_excerpt out;
    snprintf(out.text, sizeof out.text, "%s", text ? text : "");
    for (char *at = out.text; *at; at++)
        if (*at < ' ' || *at > '~') *at = '?';
    return out;
}

static void sample(struct progress_bar *progress, double now, int64_t done) {
    double fade = exp((progress->sampled - now) / FADE_SECONDS);
    progress->bytes = progress->bytes * fade + (double)MAX(done - progress->done, 0);
    progress->seconds = progress->seconds * fade + now - progress->sampled;
    progress->sampled = now;
    progress->done = done;
}

static struct terminal_excerpt figures(const struct progress_bar *progress, int64_t total) {
    struct terminal_excerpt out;
    double rate = progress->bytes / progress->seconds, left = (double)(total - progress->done) / rate;
    int used =
        snprintf(out.text, sizeof out.text, "%.0f%%, %s of %s", floor(100 * (double)progress->done / (double)total),
                 size_format(progress->done).text, size_format(total).text);
    if (!(rate >= 1 && left < 1000 * 3600)) return out;
    long seconds = lround(left);
    used += snprintf(out.text + used, sizeof out.text - used, ", %s/s, ", size_format((int64_t)rate).text);
    if (seconds < 3600)
        snprintf(out.text + used, sizeof out.text - used, "%ld:%02ld left", seconds / 60, seconds % 60);
    else
        snprintf(out.text + used, sizeof out.text - used, "%ld h %02ld min left", seconds / 3600, seconds / 60 % 60);
    return out;
}

/* A line that wrapped could not be written over. */
static void draw(const struct progress_bar *progress, const char *label, int64_t total) {
    struct winsize window = {0};
    ioctl(STDERR_FILENO, TIOCGWINSZ, &window);
    int columns = (window.ws_col ? window.ws_col : 80) - 1;
    int width = MIN(WIDEST_BAR, columns - (int)strlen(label) - 4 - FIGURES_COLUMNS);
    char bar[WIDEST_BAR + 4] = "", line[512];
    if (total && width >= NARROWEST_BAR) {
        snprintf(bar, sizeof bar, "[%*s] ", width, "");
        memset(bar + 1, '#', (size_t)(width * fmin(1, (double)progress->done / (double)total)));
    }
    snprintf(line, MIN(sizeof line, (size_t)columns + 1), "%s %s%s", label, bar,
             total ? figures(progress, total).text : "");
    log_show_passing(line);
}

void progress_bar_show(struct progress_bar *progress, const char *label, int64_t done, int64_t total) {
    double now = clock_seconds();
    if (progress->started == 0) *progress = (struct progress_bar){now, now, now, .done = done};
    bool terminal = terminal_is(stderr);
    if (now - progress->shown < (terminal ? REDRAW_SECONDS : LINE_SECONDS)) return;
    progress->shown = now;
    progress->on_screen = terminal;
    sample(progress, now, done);
    if (terminal)
        draw(progress, label, total);
    else
        log_info("%s%s%s", label, total ? ": " : "", total ? figures(progress, total).text : "");
}

void progress_bar_clear(struct progress_bar *progress) {
    if (progress->on_screen) log_show_passing("");
    *progress = (struct progress_bar){0};
}
